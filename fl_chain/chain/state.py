"""The contract's state and a round's events, as Python values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from fl_chain.chain.abi import Event
from fl_chain.protocol.encoding import ONE, Floats
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.parameters import Roster
from fl_chain.protocol.rules import scale
from fl_chain.protocol.upload import Invitation


class Phase(IntEnum):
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
    return tuple(i for i in range(bitmap.bit_length()) if bitmap >> i & 1)


def bitmap(indices: Iterable[int]) -> int:
    return sum(1 << i for i in set(indices))


@dataclass(frozen=True)
class Status:
    """`IFederation.Status`, with its sets as lists of members, and the round's roster."""

    roster: Roster = field(repr=False)
    round: int
    phase: Phase
    block: int
    now: int
    model_hash: bytes
    commits: int
    records: bytes
    seal: bytes
    weights_hash: bytes
    next_seating: int
    models: int
    opened_at: int
    opened_block: int
    sealed_at: int
    resolved: tuple[int, ...]
    attested: tuple[int, ...]
    recorded: tuple[int, ...]
    cohort: tuple[int, ...]
    posted: tuple[int, ...]
    voted: tuple[int, ...]
    named: tuple[int, ...]

    @classmethod
    def decode(cls, values: Sequence[Any], roster: Roster) -> "Status":
        number, phase, *head, _, next_seating, models, round_ = values
        _, _, opened_at, opened_block, sealed_at, resolved, _, _, *sets = round_
        fields: list[Any] = [roster, number, Phase(phase), *head, next_seating, models]
        fields += [opened_at, opened_block, sealed_at, *map(members, [resolved, *sets])]
        return cls(*fields)

    @property
    def invitation(self) -> Invitation:
        return Invitation(self.roster, self.round, self.model_hash, self.opened_at)

    @property
    def finished(self) -> bool:
        """No round runs, and none may open until the owner asks for more models."""
        return not self.phase.running and self.commits >= self.models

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
                return [self.sealed_at + self.roster.deadlines.resolve]
        return []


@dataclass(frozen=True)
class Weights:
    """The integer weights of a round, one for each of its clients."""

    hash: bytes
    integers: tuple[int, ...]
    step: int
    capped: bool

    @property
    def scale(self) -> float:
        return scale(self.step, self.integers)


class RoundLog:
    """Decodes a round's events. Clients and edges are their indices in the roster."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.events = list(events)

    def args(self, name: str) -> list[dict[str, Any]]:
        return [event.args for event in self.events if event.name == name]

    def _table(self, name: str, key: str, value: str) -> dict[int, Any]:
        return {args[key]: args[value] for args in self.args(name)}

    @property
    def records(self) -> list[tuple[int, int, bytes]]:
        """In the order in which the contract hashed them."""
        return [(a["client"], a["norm"], a["manifestHash"]) for a in self.args("ManifestRecorded")]

    @property
    def norms(self) -> dict[int, int]:
        return self._table("ManifestRecorded", "client", "norm")

    @property
    def manifest_hashes(self) -> dict[int, bytes]:
        return self._table("ManifestRecorded", "client", "manifestHash")

    @property
    def cohort(self) -> list[int]:
        return [client for args in self.args("RoundSealed") for client in args["cohort"]]

    @property
    def posts(self) -> dict[int, bytes]:
        return self._table("SharesPosted", "edge", "shares")

    @property
    def packed_measurements(self) -> bytes:
        parts = self._table("DistancesReconstructed", "chunk", "measurements")
        return b"".join(parts[chunk] for chunk in sorted(parts))

    @cached_property
    def measurements(self) -> Measurements:
        return Measurements.unpack(self.packed_measurements)

    @property
    def flagged(self) -> dict[int, float]:
        """Each outlier's score."""
        return {args["client"]: args["score"] / ONE for args in self.args("ClientFlagged")}

    @property
    def rejected(self) -> dict[int, str]:
        return self._table("ClientRejected", "client", "reason")

    @property
    def named(self) -> dict[int, str]:
        return self._table("EdgeNamed", "edge", "reason")

    @property
    def weights(self) -> Weights | None:
        for args in self.args("WeightsFixed"):
            return Weights(args["weightsHash"], args["weights"], args["step"], args["capped"])
        return None

    @property
    def filtering(self) -> str:
        return next((str(args["filtering"]) for args in self.args("FilteringWeakened")), "full")

    @property
    def abort_reason(self) -> str | None:
        return next((str(args["reason"]) for args in self.args("RoundAborted")), None)

    def distances(self, clients: int) -> Floats:
        """Between the updates of all the round's `clients`; NaN for the absent and the rejected."""
        cohort, norms, positions = self.cohort, self.norms, self.measurements.accepted()
        accepted = np.array([cohort[position] for position in positions], np.intp)
        matrix = np.full((clients, clients), np.nan)
        known = self.measurements.keep(positions).distances([norms[int(c)] for c in accepted])
        matrix[np.ix_(accepted, accepted)] = known
        return matrix
