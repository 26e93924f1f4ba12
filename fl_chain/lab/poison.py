"""Changes to a hostile client's training data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from fl_chain.learning.examples import Examples

BACKDOOR_CLASS = 0


@dataclass(frozen=True)
class Poison:
    """`change(inputs, labels, classes)` is applied to `share` of a client's examples."""

    change: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
    share: float


def _flip(inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    return inputs, classes - 1 - labels


def stamp(inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """A white square of 4 × 4 in an image's corner; for a table, the first four columns."""
    stamped = inputs.clone()
    corner = stamped[..., :4, :4] if inputs.ndim > 2 else stamped[:, :4]
    corner.fill_(1)
    return stamped, labels * 0 + BACKDOOR_CLASS


FLIP_LABELS = Poison(_flip, 1)
BACKDOOR = Poison(stamp, 0.5)


@dataclass(frozen=True)
class Poisoned:
    examples: Examples
    poison: Poison
    classes: int

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        inputs, labels = self.examples.batch(indices)
        changed, relabelled = self.poison.change(inputs, labels, self.classes)
        # Evenly spread, since a client's examples may be sorted by class.
        share, places = self.poison.share, indices.double()
        chosen = ((places + 1) * share).floor() > (places * share).floor()
        by_row = chosen.reshape(-1, *[1] * (inputs.ndim - 1))
        return changed.where(by_row, inputs), relabelled.where(chosen, labels)
