"""Typed bindings of `Aggregation.sol`: the steps that rounds and tallies share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fl_chain.chain.abi import Artifact, Event, Struct
from fl_chain.chain.announced_keys import AnnouncedKeys
from fl_chain.chain.deployed import Deployed, NoContract
from fl_chain.chain.finality import Finality
from fl_chain.chain.node import Node, address_from, to_hex
from fl_chain.chain.roster import RosterContract
from fl_chain.chain.round_log import RoundLog
from fl_chain.chain.state import Status
from fl_chain.errors import ChainError
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.messages import Upload
from fl_chain.protocol.parameters import PUBLIC, Address, Kind, Seat, Seating
from fl_chain.protocol.reconstruction import Agreement
from fl_chain.protocol.sealing import Record, bitmap

_STATUS_TRIES = 5


class AggregationContract(Deployed):
    """Reads the state of a round or a tally, and takes it as far as its measurements."""

    def __init__(self, node: Node, address: Address, artifact: Artifact, artifacts: Path) -> None:
        super().__init__(node, address, artifact)
        self._artifacts = artifacts
        self._seatings: dict[bytes, Seating] = {}

    @cached_property
    def kind(self) -> Kind:
        return PUBLIC

    @cached_property
    def announced_keys(self) -> AnnouncedKeys:
        return AnnouncedKeys(self.registry)

    @cached_property
    def registry(self) -> RosterContract:
        """The roster: who is enrolled, and on what terms."""
        address = address_from(self._call("ROSTER"))
        return RosterContract(self.node, address, self._artifacts)

    def first_event(self, name: str) -> Event | None:
        """The earliest event of this name."""
        topics = [to_hex(self.artifact.topic(name))]
        log = self.node.first_log(self.address, topics, self.registry.first_block())
        return self.artifact.decode_log(log) if log else None

    def status(self, block: int | None = None) -> Status:
        """The contract's state, now or at a block, with the seating of its round."""
        for _ in range(_STATUS_TRIES):
            struct = self._call("status", block=block)
            if seating := self._seatings.get(struct["seats"]):
                return Status.decode(struct, seating)
            seen = struct["blockNumber"]
            seating = self._seating(struct["round"]["seating"], seen)
            # A reorganisation may come between the calls, and a node may answer while it mines.
            if self._call("status", block=seen) == struct:
                recent = dict(list(self._seatings.items())[-3:])
                self._seatings = {**recent, struct["seats"]: seating}
                return Status.decode(struct, seating)
        raise ChainError("the chain changed while a round's seating was read")

    def confirmed(self, status: Status, finality: Finality) -> Status | None:
        """The status at the last final block, up to this one's; None if that precedes the
        deployment."""
        if finality.is_immediate:
            return status
        try:
            return self.status(finality.last_block(self.node, status.block))
        except NoContract:
            return None

    def past(self, number: int) -> Status:
        """The present status, but with the round, its phase and its seating those of `number`."""
        present, round_ = self._call("status"), self._call("getRound", number)
        struct = present | {"number": number, "phase": round_["stage"], "round": round_}
        return Status.decode(struct, self._seating(round_["seating"]))

    def log(self, status: Status, *events: str) -> RoundLog:
        """The named events, or all, of the round that `status` describes, up to its block."""
        names = [to_hex(self.artifact.topic(event)) for event in events] or None
        topics = [names, to_hex(status.round.to_bytes(32, "big"))]
        logs = self.node.logs([self.address], topics, status.opened_block, status.block)
        return RoundLog(map(self.artifact.decode_log, logs))

    def record(self, sender: Identity, number: int, uploads: Sequence[Upload]) -> None:
        """Records a batch of uploads' signed manifest hashes and norms."""
        batch = [
            {
                **record_struct(Record(upload.seat, upload.norm, upload.manifest_hash)),
                "r": upload.signature[:32],
                "vs": upload.signature[32:],
            }
            for upload in uploads
        ]
        self._transact(sender, "record", number, batch)

    def attest(self, edge: Identity, status: Status, seats: Sequence[Seat]) -> None:
        """Tells the contract which seats' uploads this edge holds and has verified."""
        self._transact(edge, "attest", status.round, status.records, bitmap(seats))

    def post(self, edge: Identity, status: Status, shares: bytes) -> None:
        self._transact(edge, "post", status.round, status.seal, shares)

    def resolve(self, sender: Identity, number: int, agreement: Agreement) -> None:
        """Has the contract reconstruct one chunk of the measurements from posts that agree."""
        self._transact(sender, "resolve", number, _agreement_struct(agreement))

    def challenge(self, sender: Identity, number: int, agreement: Agreement, edge: int) -> None:
        """Has the contract name an edge whose post departs from those that agree."""
        self._transact(sender, "challenge", number, _agreement_struct(agreement), edge)

    def advance(self, sender: Identity, number: int) -> None:
        """Seals a round whose time to attest is over, or aborts one that has no weights in time."""
        self._transact(sender, "advance", number)

    def _seating(self, index: int, block: int | None = None) -> Seating:
        return replace(self.registry.seating(self.address, index, block), kind=self.kind)


def record_struct(record: Record) -> Struct:
    return {"client": record.seat, "norm": record.norm, "manifestHash": record.manifest_hash}


def _agreement_struct(agreement: Agreement) -> Struct:
    return {name: getattr(agreement, name) for name in ("chunk", "edges", "shares", "witnesses")}
