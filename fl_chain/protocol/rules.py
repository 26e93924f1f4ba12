"""The integer twins of the Solidity rules and of the crowd floor, equal to them bit for bit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isqrt

from fl_chain.protocol.encoding import UNIT
from fl_chain.protocol.measurements import Measurements

MAX_WEIGHT = 2**12


@dataclass(frozen=True)
class Cohort:
    """The accepted clients, as `IRule.sol` describes them."""

    hostile: int
    norms: Sequence[int]
    sizes: Sequence[int]
    measurements: Measurements


@dataclass(frozen=True)
class Verdict:
    """`flags` holds each outlier's score, by position."""

    weights: list[int]
    step: int
    flags: dict[int, int]


def mean(cohort: Cohort) -> Verdict:
    weights = [size * norm for size, norm in zip(cohort.sizes, cohort.norms, strict=True)]
    return Verdict(weights, sum(weights) // sum(cohort.sizes), {})


def multi_krum(cohort: Cohort) -> Verdict:
    count, hostile = len(cohort.norms), cohort.hostile
    neighbours = count - hostile - 2
    scores = [
        sum(sorted(row)[1 : neighbours + 1]) for row in cohort.measurements.scaled(cohort.norms)
    ]
    kept = max(count - hostile, hostile + 3)
    outliers = sorted(range(count), key=scores.__getitem__)[kept:]
    weights = [0 if i in outliers else norm for i, norm in enumerate(cohort.norms)]
    flags = {i: isqrt(scores[i] // neighbours) // UNIT for i in outliers}
    return Verdict(weights, sum(weights) // kept, flags)


@dataclass(frozen=True)
class Rule:
    contract: str
    twin: Callable[[Cohort], Verdict]


RULES = {"mean": Rule("Mean", mean), "multi-krum": Rule("MultiKrum", multi_krum)}
DEFAULT_RULE = "multi-krum"


def crowd_floor(proportions: Sequence[int], hostile: int) -> tuple[list[int], bool] | None:
    """Integer weights that meet the floor, and whether any was capped; None if too few can."""
    capped = _cap(proportions, hostile)
    largest = max(capped)
    if largest == 0:
        return None
    rounded = [(2 * MAX_WEIGHT * weight + largest) // (2 * largest) for weight in capped]
    weights = _cap(rounded, hostile)
    return weights, capped != list(proportions) or weights != rounded


def _cap(weights: Sequence[int], hostile: int) -> list[int]:
    leader, *rest = sorted(weights, reverse=True)[hostile + 1 :]
    cap = min((leader + sum(rest)) // 2, sum(rest))
    return [min(weight, cap) for weight in weights]
