"""Step 5, second half: from measurements to weights. The twin of the contract's `filter`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from fl_chain.protocol.crowd_floor import crowd_floor
from fl_chain.protocol.encoding import ONE, UNIT
from fl_chain.protocol.identity import hash_words
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.parameters import Seat
from fl_chain.protocol.verdict import Cohort, Verdict

Filtering = Literal["full", "degraded", "off"]


class Judge(Protocol):
    """Anything that runs a rule: its twin, or its deployed code."""

    def min_clients(self, hostile: int) -> int:
        """The fewest accepted clients whose sum may be opened."""

    def judge(self, cohort: Cohort) -> Verdict: ...


@dataclass(frozen=True)
class Weights:
    """A round's integer weights, by seat, and the length of its step. `capped` says whether the
    crowd floor lowered the largest."""

    integers: tuple[int, ...]
    step: int
    capped: bool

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
    aborted, and `failure` says why."""

    rejected: list[Seat]
    flags: dict[Seat, int] = field(default_factory=dict)
    weights: Weights | None = None
    filtering: Filtering = "full"
    failure: str | None = None


def weigh(
    rule: Judge,
    hostile: int,
    sizes: Sequence[int],
    norms: Mapping[Seat, int],
    cohort: Sequence[Seat],
    measurements: Measurements,
) -> Weighing:
    """Rejects the clients whose proofs fail, has the rule judge the rest, and applies the crowd
    floor. `sizes` has an entry for every seat of the round."""
    positions = measurements.accepted()
    accepted = [cohort[position] for position in positions]
    rejected = sorted(set(cohort) - set(accepted))
    if len(accepted) < rule.min_clients(hostile):
        return Weighing(rejected, failure="too few clients passed their proofs")

    verdict = rule.judge(
        Cohort(
            hostile,
            norms=[norms[seat] for seat in accepted],
            sizes=[sizes[seat] for seat in accepted],
            measurements=measurements.keep(positions),
        )
    )
    flags = {accepted[position]: score for position, score in verdict.flags.items()}

    proportions = [0] * len(sizes)
    for seat, weight in zip(accepted, verdict.weights, strict=True):
        proportions[seat] = weight
    if (floored := crowd_floor(proportions, hostile)) is None:
        return Weighing(rejected, flags, failure="too few clients have weight to hide one another")
    integers, capped = floored
    weights = Weights(tuple(integers), verdict.step, capped)
    return Weighing(rejected, flags, weights, filtering_of(len(accepted), hostile))


def filtering_of(accepted: int, hostile: int) -> Filtering:
    """Below 2f + 4 clients, the crowd floor may keep hostile weight in."""
    if hostile == 0:
        return "off"
    return "degraded" if accepted < 2 * hostile + 4 else "full"
