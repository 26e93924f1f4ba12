"""Typed bindings of `Federation.sol`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.binding import Deployed, NoContract, create
from fl_chain.chain.node import Node, from_hex, to_hex
from fl_chain.chain.roster import Membership, RosterContract
from fl_chain.chain.state import RoundLog, Status, bitmap
from fl_chain.errors import ChainError
from fl_chain.protocol.encoding import DEFAULT_MAX_NORM
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.messages import Upload
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Address, Roster

_STATUS_TRIES = 5


@dataclass(frozen=True)
class Agreement:
    """One chunk of 2t + 1 edges' posts, and e more edges whose posts agree with them."""

    chunk: int
    edges: Sequence[int]
    shares: Sequence[bytes]
    witnesses: Sequence[int]

    def encode(self) -> tuple[object, ...]:
        return self.chunk, self.edges, self.shares, self.witnesses


class FederationContract(Deployed):
    def __init__(self, node: Node, address: Address, artifacts: Path = SHIPPED) -> None:
        super().__init__(node, address, Artifact("Federation", artifacts))
        self._artifacts = artifacts
        self._rosters: dict[bytes, Roster] = {}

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
    ) -> "FederationContract":
        """`rule` names a compiled `IRule`."""
        counts = membership.thresholds
        charter = (counts.colluding, counts.faulty, max_norm)
        rule_address = create(node, owner, Artifact(rule, artifacts))
        roster = RosterContract.deploy(node, owner, (*charter, rule_address), membership, artifacts)
        address = create(node, owner, Artifact("Federation", artifacts), roster.address)
        roster.serve(
            owner, address, create(node, owner, Artifact("Watermarks", artifacts), address)
        )
        return cls(node, address, artifacts)

    @cached_property
    def registry(self) -> RosterContract:
        """The owner's side: who is enrolled, and on what terms."""
        address = Address(from_hex(self._call("ROSTER")[0]))
        return RosterContract(self.node, address, self._artifacts)

    def model_bytes(self) -> int:
        return int(self._call("modelBytes")[0])

    def status(self, block: int | None = None) -> Status:
        for _ in range(_STATUS_TRIES):
            values = self._call("status", block=block)[0]
            _, _, seen, *_, seats, _, _, (_, seating, *_) = values
            if roster := self._rosters.get(seats):
                return Status.decode(values, roster)
            roster = self.registry.seated(self.address, seating, seen)
            # A reorganisation may come between the calls, and a node may answer while it mines.
            if self._call("status", block=seen)[0] == values:
                self._rosters = {**dict(list(self._rosters.items())[-3:]), seats: roster}
                return Status.decode(values, roster)
        raise ChainError("the chain changed while its roster was read")

    def confirmed(self, status: Status, confirmations: int) -> Status | None:
        """The status that many blocks earlier; None if that is before the deployment."""
        try:
            return self.status(max(status.block - confirmations, 0)) if confirmations else status
        except NoContract:
            return None

    def past(self, number: int) -> Status:
        """The present status, but with the round, its phase and its roster those of `number`."""
        _, _, *head, _ = self._call("status")[0]
        round_ = self._call("getRound", number)[0]
        roster = self.registry.seated(self.address, round_[1])
        return Status.decode([number, round_[0], *head, round_], roster)

    def log(self, status: Status, *events: str) -> RoundLog:
        """The named events, or all, of the round that `status` describes, up to its block."""
        names = [to_hex(self.artifact.topic(event)) for event in events] or None
        topics = [names, to_hex(status.round.to_bytes(32, "big"))]
        logs = self.node.logs([self.address], topics, status.opened_block, status.block)
        return RoundLog(map(self.artifact.decode_log, logs))

    def round_log(self, number: int) -> RoundLog:
        """All events of any round so far."""
        return self.log(self.past(number))

    def publish_model(self, owner: Identity, model: Model) -> None:
        self._transact(owner, "publishModel", model.hash, len(model.data))

    def open_round(self, sender: Identity) -> None:
        self._transact(sender, "openRound")

    def record(self, sender: Identity, number: int, uploads: Sequence[Upload]) -> None:
        batch = [
            (u.client, u.norm, u.manifest_hash, u.signature[:32], u.signature[32:]) for u in uploads
        ]
        self._transact(sender, "record", number, batch)

    def attest(self, edge: Identity, status: Status, clients: Sequence[int]) -> None:
        self._transact(edge, "attest", status.round, status.records, bitmap(clients))

    def post(self, edge: Identity, status: Status, shares: bytes) -> None:
        self._transact(edge, "post", status.round, status.seal, shares)

    def resolve(self, sender: Identity, number: int, agreement: Agreement) -> None:
        self._transact(sender, "resolve", number, agreement.encode())

    def challenge(self, sender: Identity, number: int, agreement: Agreement, edge: int) -> None:
        self._transact(sender, "challenge", number, agreement.encode(), edge)

    def filter(self, sender: Identity, number: int, log: RoundLog, state: bytes) -> None:
        self._transact(sender, "filter", number, log.records, log.packed_measurements, state)

    def vote(self, edge: Identity, status: Status, model_hash: bytes) -> None:
        self._transact(edge, "vote", status.round, status.weights_hash, model_hash)

    def report_stale_opening(self, edge: Identity, number: int, weights_hash: bytes) -> None:
        self._transact(edge, "reportStaleOpening", number, weights_hash)

    def advance(self, sender: Identity, number: int) -> None:
        self._transact(sender, "advance", number)
