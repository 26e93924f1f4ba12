"""Typed bindings of `Federation.sol` and `SealedFederation.sol`, of this release or an earlier."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fl_chain.chain.abi import SHIPPED, Artifact, Struct, rounds_artifact
from fl_chain.chain.aggregation import AggregationContract, record_struct
from fl_chain.chain.deployed import NoContract, create
from fl_chain.chain.node import Node, address_from, to_hex
from fl_chain.chain.private_rule import private_judge
from fl_chain.chain.roster import Membership, RosterContract
from fl_chain.chain.round_log import RoundLog
from fl_chain.chain.state import Phase, SealedStatus, Status
from fl_chain.chain.tallies import TalliesContract
from fl_chain.errors import InputError, Refusal
from fl_chain.protocol.ballot import Ballot
from fl_chain.protocol.encoding import DEFAULT_MAX_NORM
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import SEALED, VERSION_1, Address, Kind, Seating
from fl_chain.protocol.sealing import bitmap
from fl_chain.protocol.weighing import Judge
from fl_chain.tallies.validation import Validation


class FederationContract(AggregationContract):
    """Reads a deployed federation's rounds, and sends the transactions that play them."""

    def __init__(self, node: Node, address: Address, artifacts: Path = SHIPPED) -> None:
        super().__init__(node, address, rounds_artifact(artifacts), artifacts)

    @classmethod
    def deploy(
        cls,
        node: Node,
        owner: Identity,
        membership: Membership,
        *,
        rule: str,
        max_norm: int = DEFAULT_MAX_NORM,
        artifacts: Path = SHIPPED,
        viewing_seconds: int | None = None,
    ) -> "FederationContract":
        """Deploys a federation's contracts. `rule` names a compiled `IRule` among `artifacts`. With
        `viewing_seconds` its rounds are sealed, and edges keep their viewing keys that long."""
        roster = RosterContract.deploy(node, owner, membership, rule, max_norm, artifacts)
        return cls.deploy_on(roster, owner, artifacts, viewing_seconds)

    @classmethod
    def deploy_on(
        cls, roster: RosterContract, owner: Identity, artifacts: Path, viewing_seconds: int | None
    ) -> "FederationContract":
        """Deploys the federation that a new roster is to serve, and its `Watermarks`."""
        node = roster.node
        if viewing_seconds is None:
            address = create(node, owner, Artifact("Federation", artifacts), roster.address)
        else:
            sealed = Artifact("SealedFederation", artifacts)
            address = create(node, owner, sealed, roster.address, viewing_seconds)
        watermarks = create(node, owner, Artifact("Watermarks", artifacts), address)
        roster.serve(owner, address, watermarks)
        return cls(node, address, artifacts)

    @cached_property
    def kind(self) -> Kind:
        """Told from the code, as an RPC node's outage could pass for a missing function."""
        code = self.node.code(self.address)
        if not code:
            raise NoContract(f"there is no contract at {to_hex(self.address)} on this chain")
        if self.artifact.topic("kind")[:4] not in code:
            return VERSION_1
        found = self._call("kind")
        if found["version"] > SEALED.version:
            raise InputError(f"the contracts are of version {found['version']}: upgrade fl-chain")
        return Kind(found["version"], found["isSealed"])

    @cached_property
    def viewing_seconds(self) -> int:
        """For how long a sealed federation's edges keep a round's viewing key."""
        return int(self._call("VIEWING_SECONDS"))

    @cached_property
    def rule_code(self) -> bytes:
        """Read once, so that the code which a party runs is the code that it checked."""
        return self.node.code(self.registry.rule().address)

    @cached_property
    def private_judge(self) -> Judge:
        """Its rule, to be run on this machine."""
        return private_judge(self.rule_code, self.registry.rule().address, self.address)

    @cached_property
    def lineage(self) -> list["FederationContract"]:
        """The contracts that this federation has had, from its first to this one."""
        earlier = self.registry.predecessor() if self.kind.version > 1 else None
        before = FederationContract(self.node, earlier, self._artifacts).lineage if earlier else []
        return [*before, self]

    @cached_property
    def tallies(self) -> TalliesContract | None:
        """Its tallies. Version 1 has none, nor has a simulation that does not validate."""
        address = self.registry.tallies() if self.kind.version > 1 else None
        return TalliesContract(self.node, address, self._artifacts) if address else None

    def deploy_tallies(self, owner: Identity) -> TalliesContract:
        address = create(
            self.node, owner, Artifact("Tallies", self._artifacts), self.registry.address
        )
        self.registry.serve_tallies(owner, address)
        self.tallies = tallies = TalliesContract(self.node, address, self._artifacts)
        return tallies

    def validations(self) -> dict[int, Validation]:
        """Each scored model's scores, under these contracts or earlier ones, by its count of
        commits."""
        tallies = filter(None, (contract.tallies for contract in self.lineage))
        return {n: found for own in tallies for n, found in own.validations(own.status()).items()}

    def successor(self) -> Address | None:
        """The roster that takes over from this federation, once the owner has retired it."""
        return self.registry.successor() if self.kind.version > 1 else None

    def parts(self) -> dict[str, Address]:
        """Every contract that the federation runs, by its job."""
        roster, kind = self.registry, self.kind
        parts = {"federation": self.address, "roster": roster.address}
        parts |= {"rule": roster.rule().address, "watermarks": roster.watermarks()}
        parts |= {"tallies": self.tallies.address} if self.tallies else {}
        created = ["interpolator", *["weigher"] * (not kind.sealed)] if kind.version > 1 else []
        return parts | {job: address_from(self._call(job.upper())) for job in created}

    def model_bytes(self) -> int:
        return int(self._call("modelBytes"))

    def sealed_status(self, status: Status) -> SealedStatus:
        """The rest of a sealed federation's state, at the block of `status`."""
        return SealedStatus.decode(self._call("sealedStatus", block=status.block))

    def rounds(self) -> Iterator[Status]:
        """Each round that this contract has played, the latest first, as `past` gives it."""
        return map(self.past, reversed(range(self._first_round, self.status().round + 1)))

    def committers(self, status: Status) -> Seating | None:
        """The seating of the round that committed the model of `status`. None for a first model."""
        if (found := self._last_commit(status)) is None:
            return None
        contract, _, round_ = found
        is_same = contract is self and round_["seating"] == status.seating_index
        return status.seating if is_same else contract._seating(round_["seating"])

    def previous_model_hash(self, status: Status) -> bytes | None:
        """The hash of the model that the model of `status` was made from, under these contracts or
        earlier ones. None for a first model."""
        if status.commits == 0:
            return None
        if found := self._last_commit(status):
            contract, number, round_ = found
            made = replace(status, round=number, opened_block=round_["openedBlock"])
            log = contract.log(made, "RoundOpened", "ModelCommitted")
            match [event.args["modelHash"] for event in log.events]:
                case [bytes(previous), status.model_hash]:
                    return previous
        raise Refusal("the chain changed while its previous model was read")

    def round_log(self, number: int) -> RoundLog:
        """All events of any round so far."""
        return self.log(self.past(number))

    def publish_model(self, owner: Identity, model: Model) -> None:
        self._transact(owner, "publishModel", model.hash, len(model.data))

    def open_round(self, sender: Identity) -> None:
        self._transact(sender, "openRound")

    def filter(self, sender: Identity, number: int, log: RoundLog) -> None:
        """Runs the filter on what `log` holds, or goes on where the rule paused."""
        records = list(map(record_struct, log.records))
        self._transact(sender, "filter", number, records, log.packed_measurements, log.rule_state)

    def vote_verdict(
        self, edge: Identity, status: Status, memory_hash: bytes, inputs: bytes, ballot: Ballot
    ) -> None:
        """Votes for a sealed round's verdict. The hashes say what the edge worked it out from."""
        struct = {
            "tooShort": bitmap(ballot.too_short),
            "tooLong": bitmap(ballot.too_long),
            "flagged": bitmap(ballot.flagged),
            "weightsHash": ballot.weights_hash,
            "nextMemory": ballot.next_memory,
        }
        self._transact(edge, "voteVerdict", status.round, status.seal, memory_hash, inputs, struct)

    def vote_reset(self, edge: Identity, number: int, memory_hash: bytes) -> None:
        """Votes, after round `number`, to empty a memory that the edges have lost."""
        self._transact(edge, "voteReset", number, memory_hash)

    def vote(self, edge: Identity, status: Status, model_hash: bytes) -> None:
        self._transact(edge, "vote", status.round, status.weights_hash, model_hash)

    def report_stale_opening(self, edge: Identity, number: int, weights_hash: bytes) -> None:
        """Reports that this edge opened a sum under weights that a reorganisation has replaced."""
        self._transact(edge, "reportStaleOpening", number, weights_hash)

    @cached_property
    def _first_round(self) -> int:
        """A successor's first round is the one after its predecessor's last."""
        return self.lineage[-2].status().round + 1 if len(self.lineage) > 1 else 1

    def _last_commit(self, status: Status) -> tuple["FederationContract", int, Struct] | None:
        """The round that committed the model of `status`: its contract, its number and itself."""
        for number in reversed(range(self._first_round, status.round + (not status.phase.running))):
            round_ = self._call("getRound", number)
            if round_["stage"] == Phase.COMMITTED:
                return self, number, round_
        *earlier, _ = self.lineage
        return earlier[-1]._last_commit(earlier[-1].status()) if earlier else None
