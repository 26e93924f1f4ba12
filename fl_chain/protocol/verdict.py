"""What a rule is given, and what it gives back; the twins of `IRule.sol`'s types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.parameters import ClientId


@dataclass(frozen=True)
class Cohort:
    """What a rule judges: the cohort without its rejected clients, by position.

    `memory` has, by client id, the bytes that the rule left in earlier rounds. Only the twin of a
    sealed federation's rule has one.
    """

    hostile: int
    norms: Sequence[int]
    sizes: Sequence[int]
    measurements: Measurements
    ids: Sequence[ClientId] = ()
    memory: Mapping[ClientId, bytes] = field(default_factory=dict)

    @property
    def trusted(self) -> int:
        """How many clients a robust rule keeps: all but f, and enough for the crowd floor."""
        return max(len(self.norms) - self.hostile, self.hostile + 3)


@dataclass(frozen=True)
class Verdict:
    """A rule's weights, step and flags. `weights` go by position, and `flags` maps each outlier's
    position to its score. `memory` replaces what is remembered of those clients."""

    weights: list[int]
    step: int
    flags: dict[int, int]
    memory: Mapping[ClientId, bytes] = field(default_factory=dict)
