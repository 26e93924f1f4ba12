"""What a rule is given, and what it gives back; the twins of `IRule.sol`'s types."""

from collections.abc import Sequence
from dataclasses import dataclass

from fl_chain.protocol.measurements import Measurements


@dataclass(frozen=True)
class Notes:
    """What a rule remembers: 255 bits about the federation, and 63 about each client, by position.
    Each is 0 until the rule first writes it."""

    common: int = 0
    clients: Sequence[int] = ()


@dataclass(frozen=True)
class Cohort:
    """What a rule judges: the cohort without its rejected clients, by position."""

    hostile: int
    norms: Sequence[int]
    sizes: Sequence[int]
    measurements: Measurements
    notes: Notes = Notes()

    @property
    def trusted(self) -> int:
        """How many clients a robust rule keeps: all but f, and enough for the crowd floor."""
        return max(len(self.norms) - self.hostile, self.hostile + 3)


@dataclass(frozen=True)
class Verdict:
    """A rule's weights, step and flags. `weights` go by position, and `flags` maps each outlier's
    position to its score. A rule that remembers gives `notes`, which replace the cohort's."""

    weights: list[int]
    step: int
    flags: dict[int, int]
    notes: Notes | None = None
