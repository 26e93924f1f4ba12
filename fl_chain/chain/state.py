"""The contract's state, as Python values."""

from dataclasses import dataclass, field
from enum import IntEnum

from fl_chain.chain.abi import Struct
from fl_chain.protocol.parameters import BEFORE_TALLIES, Seat, Seating
from fl_chain.protocol.upload import Invitation


class Phase(IntEnum):
    """How far a round has got, numbered as in the contract."""

    IDLE = 0
    RECORDING = 1
    ATTESTING = 2
    RESOLVING = 3
    FILTERING = 4
    OPENING = 5
    COMMITTED = 6
    ABORTED = 7

    @property
    def running(self) -> bool:
        return Phase.IDLE < self < Phase.COMMITTED


def members(bitmap: int) -> tuple[int, ...]:
    """Lists a set that the contract keeps as a bitmap."""
    return tuple(i for i in range(bitmap.bit_length()) if bitmap >> i & 1)


def seats_in(bitmap: int) -> tuple[Seat, ...]:
    return tuple(map(Seat, members(bitmap)))


@dataclass(frozen=True)
class Status:
    """All that a party needs to choose its next step, as of one block: `IAggregation.Status`.

    `resolved` lists chunks; `attested`, `posted`, `voted` and `named` list edges. `commits` counts
    the committed models, and `models` is the owner's limit on them. `latest_amendment` changes
    whenever the owner amends the roster. In a tally, `model_hash` is its subject.
    """

    seating: Seating = field(repr=False)
    round: int
    phase: Phase
    block: int
    now: int
    model_hash: bytes
    commits: int
    records: bytes
    seal: bytes
    weights_hash: bytes
    seating_hash: bytes
    seating_index: int
    latest_amendment: int
    models: int
    opened_at: int
    opened_block: int
    sealed_at: int
    resolved: tuple[int, ...]
    attested: tuple[int, ...]
    recorded: tuple[Seat, ...]
    cohort: tuple[Seat, ...]
    posted: tuple[int, ...]
    voted: tuple[int, ...]
    named: tuple[int, ...]

    @classmethod
    def decode(cls, struct: Struct, seating: Seating) -> "Status":
        round_ = struct["round"]
        return cls(
            seating=seating,
            round=struct["number"],
            phase=Phase(struct["phase"]),
            block=struct["blockNumber"],
            now=struct["timestamp"],
            model_hash=struct["modelHash"],
            commits=struct["commits"],
            records=struct["records"],
            seal=struct["seal"],
            weights_hash=struct["weightsHash"],
            seating_hash=struct["seats"],
            seating_index=round_["seating"],
            latest_amendment=struct["nextSeating"],
            models=struct["models"],
            opened_at=round_["openedAt"],
            opened_block=round_["openedBlock"],
            sealed_at=round_["sealedAt"],
            resolved=members(round_["resolved"]),
            attested=members(round_["attested"]),
            recorded=seats_in(round_["recorded"]),
            cohort=seats_in(round_["cohort"]),
            posted=members(round_["posted"]),
            voted=members(round_["voted"]),
            named=members(round_["named"]),
        )

    @property
    def invitation(self) -> Invitation:
        return Invitation(self.seating, self.round, self.model_hash, self.opened_at)

    @property
    def is_tally(self) -> bool:
        return self.round >= BEFORE_TALLIES

    @property
    def name(self) -> str:
        """As in "round 3" or "tally 3"."""
        return f"tally {self.round - BEFORE_TALLIES}" if self.is_tally else f"round {self.round}"

    @property
    def finished(self) -> bool:
        """No round runs, and none may open until the owner asks for more models."""
        return not (self.phase.running or self.is_tally) and self.commits >= self.models

    def has_ended(self, final: "Status | None") -> bool:
        """Whether this round has ended for good, given the status as of the last final block."""
        return final is not None and final.round == self.round and not final.phase.running

    @property
    def deadlines(self) -> list[int]:
        """The times after which parties in this phase stop waiting; the last one ends it."""
        invitation = self.invitation
        match self.phase:
            case Phase.RECORDING:
                return [invitation.upload_by, invitation.record_by]
            case Phase.ATTESTING:
                return [invitation.record_by, invitation.attest_by]
            case Phase.RESOLVING | Phase.FILTERING:
                return [self.sealed_at + self.seating.deadlines.resolve]
            case Phase.OPENING if self.is_tally:
                return [self.sealed_at + self.seating.deadlines.resolve]
        return []


@dataclass(frozen=True)
class SealedStatus:
    """What a sealed federation adds to `Status`: `ISealedFederation.SealedStatus`."""

    memory_hash: bytes
    previous_model: bytes
    judged: tuple[int, ...]
    reset_votes: tuple[int, ...]

    @classmethod
    def decode(cls, struct: Struct) -> "SealedStatus":
        return cls(
            memory_hash=struct["memoryHash"],
            previous_model=struct["previousModel"],
            judged=members(struct["judged"]),
            reset_votes=members(struct["resetVotes"]),
        )
