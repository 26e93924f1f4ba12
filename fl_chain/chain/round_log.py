"""A round's events, as Python values."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from fl_chain.chain.abi import Event
from fl_chain.protocol.ballot import SealedVerdict
from fl_chain.protocol.encoding import ONE, Floats
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.messages import cut
from fl_chain.protocol.parameters import Seat, Seating
from fl_chain.protocol.sealing import Record
from fl_chain.protocol.verdict import Notes
from fl_chain.protocol.viewing import ViewingKey
from fl_chain.protocol.weighing import Filtering, Weights

# The contract's reason for naming an edge that voted against a sealed round's verdict.
_WRONG_VERDICT = "voted for a wrong verdict"


class RoundLog:
    """Answers questions about one round from its events, in which a client is its seat.

    It may hold only some kinds of event, and then knows nothing of the others.
    """

    def __init__(self, events: Iterable[Event]) -> None:
        self.events = list(events)

    def args(self, name: str) -> list[dict[str, Any]]:
        """The arguments of each event with this name."""
        return [event.args for event in self.events if event.name == name]

    @property
    def records(self) -> list[Record]:
        """The recorded manifests, in the order in which the contract hashed them."""
        recorded = self.args("ManifestRecorded")
        return [Record(args["client"], args["norm"], args["manifestHash"]) for args in recorded]

    @property
    def norms(self) -> dict[Seat, int]:
        return self._table("ManifestRecorded", "client", "norm")

    @property
    def manifest_hashes(self) -> dict[Seat, bytes]:
        return self._table("ManifestRecorded", "client", "manifestHash")

    @property
    def has_cohort(self) -> bool:
        return bool(self.args("RoundSealed"))

    @property
    def cohort(self) -> list[Seat]:
        return list(self._last("RoundSealed", "cohort", ()))

    @property
    def seal(self) -> bytes:
        """The hash that fixes the cohort and its uploads; empty until the round has a cohort."""
        return bytes(self._last("RoundSealed", "seal", b""))

    @property
    def posts(self) -> dict[int, bytes]:
        """Each edge's packed shares of the measurements."""
        return self._table("SharesPosted", "edge", "shares")

    @property
    def resolved(self) -> dict[int, bytes]:
        """Each reconstructed chunk of the packed measurements."""
        return self._table("DistancesReconstructed", "chunk", "measurements")

    @property
    def packed_measurements(self) -> bytes:
        return b"".join(part for _, part in sorted(self.resolved.items()))

    @cached_property
    def measurements(self) -> Measurements:
        return Measurements.unpack(self.packed_measurements)

    @property
    def rule_state(self) -> bytes:
        """What a rule that paused must be called with next; empty if it has not paused."""
        return bytes(self._last("FilterPaused", "state", b""))

    @property
    def flags(self) -> dict[Seat, int]:
        """Each outlier's score, as the contract's integer with 18 decimals."""
        return self._table("ClientFlagged", "client", "score")

    @property
    def flagged(self) -> dict[Seat, float]:
        """Each outlier's score as a float. Where the log `hides_verdict`, each is 0."""
        return {seat: score / ONE for seat, score in self.flags.items()}

    @property
    def hides_verdict(self) -> bool:
        """Whether the edges voted on a verdict whose scores and weights these events lack."""
        return bool(self.args("VerdictFixed"))

    @property
    def rejected(self) -> dict[Seat, str]:
        """The reason for each rejection, by seat."""
        return self._table("ClientRejected", "client", "reason")

    @property
    def named(self) -> dict[int, str]:
        """The reason for which each named edge was named."""
        return self._table("EdgeNamed", "edge", "reason")

    @property
    def named_for_verdict(self) -> set[int]:
        """The edges that were named for their vote on the verdict, and not for their shares."""
        return {edge for edge, reason in self.named.items() if reason == _WRONG_VERDICT}

    def misdeed_of(self, edge: int) -> str:
        """Ends the sentence "It was named for …"."""
        return "a wrong verdict" if edge in self.named_for_verdict else "wrong shares"

    @property
    def weights(self) -> Weights | None:
        for args in self.args("WeightsFixed"):
            integers = args["weights"]
            # Version 1 says only that the largest were lowered.
            cap = max(integers) if args["capped"] else None
            largest = [seat for seat, weight in enumerate(integers) if weight == cap]
            capped = self._last("WeightsCapped", "clients", largest)
            return Weights(integers, args["step"], tuple(capped))
        return None

    def memory_after(self, seating: Seating, before: Memory) -> Memory:
        """What a public federation's rule remembers once this round has written any notes."""
        if not (written := self._last("NotesWritten", "notes", b"")):
            return before
        common, *notes = map(int.from_bytes, cut(written, 32))
        rejected = self.rejected
        accepted = [seating.id_of(seat) for seat in self.cohort if seat not in rejected]
        return before.after(accepted, Notes(common, notes))

    @property
    def weights_hash(self) -> bytes | None:
        """What names the round's weights, in the open or as a commitment; None if it has none."""
        sealed = self._last("VerdictFixed", "weightsHash", b"")
        found: bytes = self._last("WeightsFixed", "weightsHash", sealed)
        return found if any(found) else None

    @property
    def ballot_hash(self) -> bytes | None:
        """The hash of the ballot that won a sealed round's vote."""
        found: bytes | None = self._last("VerdictFixed", "ballotHash", None)
        return found

    @property
    def filtering(self) -> Filtering:
        found: Filtering = self._last("FilteringWeakened", "filtering", "full")
        return found

    @property
    def abort_reason(self) -> str | None:
        found: str | None = self._last("RoundAborted", "reason", None)
        return found

    def is_opened_by(self, key: ViewingKey, seating: Seating) -> bool:
        """Whether all of a viewing key, the rule's memory included, is what this sealed round's
        manifests and verdict commit to."""
        recorded = self.manifest_hashes
        return (
            key.seal == self.seal
            and key.memory.commitment == self._last("VerdictFixed", "memoryHash", None)
            and key.fits(seating, {seat: recorded[seat] for seat in self.cohort})
        )

    def distances(self, seats: int) -> Floats:
        """The distances between the updates of all `seats`; NaN for the absent and the rejected."""
        cohort, norms, positions = self.cohort, self.norms, self.measurements.accepted()
        accepted = [cohort[position] for position in positions]
        matrix, rows = np.full((seats, seats), np.nan), np.array(accepted, np.intp)
        known = self.measurements.keep(positions).distances([norms[seat] for seat in accepted])
        matrix[np.ix_(rows, rows)] = known
        return matrix

    def _table(self, name: str, key: str, value: str) -> dict[Any, Any]:
        return {args[key]: args[value] for args in self.args(name)}

    def _last(self, name: str, key: str, default: Any) -> Any:
        return next((args[key] for args in reversed(self.args(name))), default)


class UnsealedLog(RoundLog):
    """A sealed round's log, which also answers with all that its viewing key shows.

    `records`, `posts` and `resolved` stay as they are on the chain. Where the chain's verdict is
    not the one that the key gives, its weights and scores stay hidden: nobody can know them.
    """

    def __init__(self, log: RoundLog, verdict: SealedVerdict) -> None:
        super().__init__(log.events)
        self.verdict, ballot = verdict, verdict.ballot
        self._agrees = ballot.hash == log.ballot_hash and log.flags.keys() == set(ballot.flagged)

    @property
    def hides_verdict(self) -> bool:
        return not self._agrees

    @property
    def norms(self) -> dict[Seat, int]:
        return self.verdict.key.norms

    @property
    def packed_measurements(self) -> bytes:
        return self.verdict.measurements.pack()

    @property
    def flags(self) -> dict[Seat, int]:
        return dict(sorted(self.verdict.weighing.flags.items())) if self._agrees else super().flags

    @property
    def weights(self) -> Weights | None:
        return self.verdict.weighing.weights if self._agrees else None
