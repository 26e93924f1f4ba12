"""What a rule is given, and what it gives back; the twins of `IRule.sol`'s types."""

from collections.abc import Sequence
from dataclasses import dataclass

from fl_chain.protocol.measurements import Measurements


@dataclass(frozen=True)
class Cohort:
    """The accepted clients, in client order."""

    hostile: int
    norms: Sequence[int]
    sizes: Sequence[int]
    measurements: Measurements

    @property
    def trusted(self) -> int:
        """How many clients a robust rule keeps: all but f, and enough for the crowd floor."""
        return max(len(self.norms) - self.hostile, self.hostile + 3)


@dataclass(frozen=True)
class Verdict:
    """`flags` holds each outlier's score, by position."""

    weights: list[int]
    step: int
    flags: dict[int, int]
