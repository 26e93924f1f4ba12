"""A rule that sees the updates in the clear."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fl_chain.errors import InputError
from fl_chain.protocol.encoding import Floats


def _no_examples(update: Floats) -> tuple[float, float]:
    raise InputError("this rule validates on examples from the test set: give one")


@dataclass(frozen=True)
class Context:
    """`validate(update)` gives the error rate and the loss of the model after that update, on 100
    examples that the server holds."""

    hostile: int
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    validate: Callable[[Floats], tuple[float, float]] = _no_examples


@dataclass(frozen=True)
class Aggregate:
    """Rules that weigh whole updates also give `shares`: each one's part of the weight."""

    update: Floats
    flagged: list[int] = field(default_factory=list)
    shares: Floats | None = None
    filtering: str = "full"

    @classmethod
    def of(cls, result: "Floats | Aggregate") -> "Aggregate":
        return result if isinstance(result, Aggregate) else cls(np.asarray(result, np.float64))


@dataclass(frozen=True)
class Defence:
    """`geometric` rules depend only on inner products, so an attacker can try them on a few
    coordinates in place of the whole model. `not_private` says why the contract cannot run it."""

    name: str
    rule: Callable[[Floats, Context], Floats | Aggregate]
    geometric: bool = False
    not_private: str | None = "it needs the updates in the clear"

    def __call__(self, updates: Floats, context: Context) -> Aggregate:
        return Aggregate.of(self.rule(updates, context))
