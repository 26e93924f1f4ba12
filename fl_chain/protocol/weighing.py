"""Step 5, second half: from measurements to weights. The twin of the contract's `filter`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from fl_chain.errors import Refusal
from fl_chain.protocol.crowd_floor import crowd_floor
from fl_chain.protocol.encoding import ONE, UNIT
from fl_chain.protocol.identity import hash_words
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.parameters import ClientId, Seat, Seating
from fl_chain.protocol.verdict import Cohort, Notes, Verdict

Filtering = Literal["full", "degraded", "off"]


class Judge(Protocol):
    """Anything that runs a rule: its twin, or its deployed code."""

    def min_clients(self, hostile: int) -> int:
        """The fewest accepted clients whose sum may be opened."""

    def judge(self, cohort: Cohort) -> Verdict: ...


@dataclass(frozen=True)
class Weights:
    """A round's integer weights, by seat, and the length of its step. `capped` has the seats
    whose weights the crowd floor lowered."""

    integers: tuple[int, ...]
    step: int
    capped: tuple[Seat, ...]

    @property
    def scale(self) -> float:
        """The model's update is this times Σ w·x. It is one correctly rounded division."""
        return self.step / (ONE * UNIT * sum(self.integers))

    @property
    def fractions(self) -> list[float]:
        total = sum(self.integers) or 1
        return [weight / total for weight in self.integers]

    def hash(self, seal: bytes) -> bytes:
        """The contract's name for these weights, in the round with this seal."""
        array_offset = 3 * 32
        return hash_words(seal, array_offset, self.step, len(self.integers), *self.integers)


@dataclass(frozen=True)
class Weighing:
    """What the filter decided. `flags` holds each outlier's score. Without `weights` the round is
    aborted, and `failure` says why. `memory` is the rule's, should the round commit a model."""

    rejected: list[Seat]
    flags: dict[Seat, int] = field(default_factory=dict)
    weights: Weights | None = None
    filtering: Filtering = "full"
    failure: str | None = None
    memory: Memory = field(default=Memory(), repr=False)


@dataclass(frozen=True)
class Terms:
    """What the filter needs of a round's seating. `ids` and `sizes` go by seat."""

    hostile: int
    ids: Sequence[ClientId]
    sizes: Sequence[int]
    floor_on_squares: bool = True

    @classmethod
    def of(cls, seating: Seating) -> "Terms":
        return cls(seating.thresholds.hostile, seating.ids, seating.sizes, seating.kind.version > 1)


def weigh(
    rule: Judge,
    terms: Terms,
    norms: Mapping[Seat, int],
    cohort: Sequence[Seat],
    measurements: Measurements,
    memory: Memory | None = None,
) -> Weighing:
    """Rejects the clients whose proofs fail, has the rule judge the rest, and applies the crowd
    floor. Raises `Refusal` if the verdict breaks `IRule`'s limits, as the contract would."""
    hostile, sizes, memory = terms.hostile, terms.sizes, memory or Memory()
    positions = measurements.accepted()
    accepted = [cohort[position] for position in positions]
    rejected = sorted(set(cohort) - set(accepted))
    if len(accepted) < rule.min_clients(hostile):
        return Weighing(rejected, failure="too few clients passed their proofs")

    ids = [terms.ids[seat] for seat in accepted]
    verdict = rule.judge(
        Cohort(
            hostile,
            norms=[norms[seat] for seat in accepted],
            sizes=[sizes[seat] for seat in accepted],
            measurements=measurements.keep(positions),
            notes=memory.notes_on(ids),
        )
    )
    _check(verdict, len(accepted))
    flags = {accepted[position]: score for position, score in verdict.flags.items()}

    proportions = [0] * len(sizes)
    for seat, weight in zip(accepted, verdict.weights, strict=True):
        proportions[seat] = weight
    if (floored := crowd_floor(proportions, hostile, squares=terms.floor_on_squares)) is None:
        return Weighing(rejected, flags, failure="too few clients have weight to hide one another")
    integers, capped = floored
    weights = Weights(tuple(integers), verdict.step, tuple(map(Seat, capped)))
    filtering = filtering_of(len(accepted), hostile)
    return Weighing(rejected, flags, weights, filtering, memory=memory.after(ids, verdict.notes))


def _check(verdict: Verdict, accepted: int) -> None:
    notes = verdict.notes or Notes(0, [0] * accepted)
    if (
        len(verdict.weights) != accepted
        or not all(0 <= weight < 2**192 for weight in verdict.weights)
        or not 0 <= verdict.step < 2**96
        or not all(0 <= position < accepted for position in verdict.flags)
        or len(notes.clients) != accepted
        or not 0 <= notes.common < 2**255
        or not all(0 <= note < 2**63 for note in notes.clients)
    ):
        raise Refusal("the rule's verdict breaks the limits that IRule sets")


def filtering_of(accepted: int, hostile: int) -> Filtering:
    """Below 2f + 4 clients, the crowd floor may keep hostile weight in."""
    if hostile == 0:
        return "off"
    return "degraded" if accepted < 2 * hostile + 4 else "full"
