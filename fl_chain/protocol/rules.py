"""The integer twins of the Solidity rules and of the crowd floor, equal to them bit for bit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isqrt

from fl_chain.protocol.encoding import ONE, UNIT
from fl_chain.protocol.spectral import spectral
from fl_chain.protocol.verdict import Cohort, Verdict

MAX_WEIGHT = 2**12


def mean(cohort: Cohort) -> Verdict:
    weights = [size * norm for size, norm in zip(cohort.sizes, cohort.norms, strict=True)]
    return Verdict(weights, sum(weights) // sum(cohort.sizes), {})


def multi_krum(cohort: Cohort) -> Verdict:
    count, hostile = len(cohort.norms), cohort.hostile
    neighbours = count - hostile - 2
    scores = [
        sum(sorted(row)[1 : neighbours + 1]) for row in cohort.measurements.scaled(cohort.norms)
    ]
    outliers = sorted(range(count), key=scores.__getitem__)[cohort.trusted :]
    weights = [0 if i in outliers else norm for i, norm in enumerate(cohort.norms)]
    flags = {i: isqrt(scores[i] // neighbours) // UNIT for i in outliers}
    return Verdict(weights, sum(weights) // cohort.trusted, flags)


@dataclass(frozen=True)
class Rule:
    contract: str
    twin: Callable[[Cohort], Verdict]
    robust: bool = True

    def min_clients(self, hostile: int) -> int:
        return max(hostile + 3, 2 * hostile + 1 if self.robust else 0)


RULES = {
    "spectral": Rule("Spectral", spectral),
    "mean": Rule("Mean", mean, robust=False),
    "multi-krum": Rule("MultiKrum", multi_krum),
}
DEFAULT_RULE = "spectral"


def filtering(accepted: int, hostile: int) -> str:
    if hostile == 0:
        return "off"
    return "degraded" if accepted < 2 * hostile + 4 else "full"


def scale(step: int, weights: Sequence[int]) -> float:
    """The update is this times Σ w·x. One correctly rounded division of integers."""
    return step / (ONE * UNIT * sum(weights))


def crowd_floor(proportions: Sequence[int], hostile: int) -> tuple[list[int], bool] | None:
    """Integer weights that meet the floor, and whether any was capped; None if too few can."""
    capped = _cap(proportions, hostile)
    largest = max(capped)
    if largest == 0:
        return None
    rounded = [(2 * MAX_WEIGHT * weight + largest) // (2 * largest) for weight in capped]
    weights = _cap(rounded, hostile)
    return weights, capped != list(proportions) or weights != rounded


def meets_floor(weights: Sequence[int], hostile: int) -> bool:
    """Whether, whichever clients are hostile, the others' updates hide one another in the sum."""
    ordered = sorted(weights, reverse=True)
    return sum(ordered[hostile + 1 :]) >= 2 * ordered[0] > 0 and ordered[0] <= MAX_WEIGHT


def _cap(weights: Sequence[int], hostile: int) -> list[int]:
    leader, *rest = sorted(weights, reverse=True)[hostile + 1 :]
    cap = min((leader + sum(rest)) // 2, sum(rest))
    return [min(weight, cap) for weight in weights]
