"""The built-in rules: each contract's name, and its twin, which equals it bit for bit."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isqrt

from fl_chain.protocol.encoding import UNIT
from fl_chain.protocol.spectral import spectral
from fl_chain.protocol.verdict import Cohort, Verdict


def mean(cohort: Cohort) -> Verdict:
    """Averages the updates by their clients' sizes, and flags nobody."""
    weights = [size * norm for size, norm in zip(cohort.sizes, cohort.norms, strict=True)]
    return Verdict(weights, sum(weights) // sum(cohort.sizes), {})


def multi_krum(cohort: Cohort) -> Verdict:
    """Flags the updates that lie farthest from their nearest neighbours, and averages the rest.
    No update counts as longer than twice the (f + 1)th largest norm."""
    count, hostile = len(cohort.norms), cohort.hostile
    neighbours = count - hostile - 2
    scores = [
        sum(sorted(row)[1 : neighbours + 1]) for row in cohort.measurements.scaled(cohort.norms)
    ]
    outliers = sorted(range(count), key=scores.__getitem__)[cohort.trusted :]
    longest = 2 * sorted(cohort.norms)[-hostile - 1]
    weights = [0 if i in outliers else min(norm, longest) for i, norm in enumerate(cohort.norms)]
    flags = {i: isqrt(scores[i] // neighbours) // UNIT for i in outliers}
    return Verdict(weights, sum(weights) // cohort.trusted, flags)


@dataclass(frozen=True)
class Rule:
    """A rule's contract and its twin. A `robust` one needs an honest majority to judge."""

    contract: str
    twin: Callable[[Cohort], Verdict]
    robust: bool = True

    def judge(self, cohort: Cohort) -> Verdict:
        return self.twin(cohort)

    def min_clients(self, hostile: int) -> int:
        return max(hostile + 3, 2 * hostile + 1 if self.robust else 0)


RULES = {
    "spectral": Rule("Spectral", spectral),
    "mean": Rule("Mean", mean, robust=False),
    "multi-krum": Rule("MultiKrum", multi_krum),
}
DEFAULT_RULE = "spectral"
