"""The interface through which the lab runs any rule on updates in the clear."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median_high

import numpy as np

from fl_chain.errors import InputError
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.server_step import Course
from fl_chain.protocol.verdict import Notes


def _no_examples(update: Floats) -> tuple[float, float]:
    raise InputError("this rule validates on examples from the test set: give one")


@dataclass(frozen=True)
class Context:
    """What a plaintext rule gets besides the updates.

    `hostile` is f. `validate(update)` gives the error rate and the loss of the model after that
    update, on 100 examples that the server holds. `sizes` and the rule's `notes` go by row, and
    `course` is how the model has been moving.
    """

    hostile: int
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    validate: Callable[[Floats], tuple[float, float]] = _no_examples
    sizes: Sequence[int] = ()
    notes: Notes = field(default_factory=Notes)
    course: Course = field(default_factory=Course)

    def sizes_of(self, rows: int) -> list[int]:
        """A size for each of so many rows. Any that it does not know gets the median."""
        usual = median_high(self.sizes or [1])
        return [*self.sizes, *[usual] * rows][:rows]


@dataclass(frozen=True)
class Aggregate:
    """A rule's result: the combined update, and the rows that it flagged.

    Rules that weigh whole updates also give their `weight_fractions`. `filtering` is
    "full", "degraded" or "off", as docs/filter.md explains. `capped` has the rows whose weights the
    crowd floor lowered, and `notes` what the rule is to remember of each row.
    """

    update: Floats
    flagged: list[int] = field(default_factory=list)
    weight_fractions: Floats | None = None
    filtering: str = "full"
    capped: list[int] = field(default_factory=list)
    notes: Notes | None = None

    @classmethod
    def of(cls, result: "Floats | Aggregate") -> "Aggregate":
        return result if isinstance(result, Aggregate) else cls(np.asarray(result, np.float64))


@dataclass(frozen=True)
class Defence:
    """A named rule, as the lab runs it.

    A `geometric` rule depends only on inner products, so an attacker can try it on a few
    coordinates in place of the whole model. `not_private` says why the contract cannot run the
    rule, and is None if it can.
    """

    name: str
    rule: Callable[[Floats, Context], Floats | Aggregate]
    geometric: bool = False
    not_private: str | None = "it needs the updates in the clear"

    def __call__(self, updates: Floats, context: Context) -> Aggregate:
        return Aggregate.of(self.rule(updates, context))
