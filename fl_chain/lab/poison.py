"""Poisons a hostile client's training data, with flipped labels or a backdoor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fl_chain.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from fl_chain.learning.examples import Batch, Examples

BACKDOOR_CLASS = 0


@dataclass(frozen=True)
class Poison:
    """An attack on training data: `change(inputs, labels, classes)` is applied to the fraction
    `fraction` of a client's examples."""

    change: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
    fraction: float


def plain(batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns a batch as one tensor of inputs and one class for each, or raises `InputError` if it
    has another form."""
    inputs, labels = batch
    if isinstance(inputs, list | dict) or labels.numel() != len(labels):
        raise InputError("an attack on the data needs one input tensor and one class an example")
    return inputs, labels


def _flip(inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    return inputs, classes - 1 - labels


def stamp(inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Adds the backdoor's pattern to inputs, and relabels them as `BACKDOOR_CLASS`. The pattern is
    a white square of 4 × 4 in an image's corner, or ones in a table's first four columns."""
    stamped = inputs.clone()
    corner = stamped[..., :4, :4] if inputs.ndim > 2 else stamped[:, :4]
    corner.fill_(1)
    return stamped, labels * 0 + BACKDOOR_CLASS


FLIP_LABELS = Poison(_flip, 1)
BACKDOOR = Poison(stamp, 0.5)


@dataclass(frozen=True)
class Poisoned:
    """A client's examples with a poison applied as they are read. It is also its own torch
    dataset."""

    examples: Examples
    poison: Poison
    classes: int

    @property
    def dataset(self) -> Poisoned:
        return self

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        import torch

        inputs, labels = self.batch(torch.tensor([range(len(self))[index]]))
        return inputs[0], labels[0]

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        inputs, labels = plain(self.examples.batch(indices))
        changed, relabelled = self.poison.change(inputs, labels, self.classes)
        # Evenly spread, since a client's examples may be sorted by class.
        fraction, places = self.poison.fraction, indices.double()
        chosen = ((places + 1) * fraction).floor() > (places * fraction).floor()
        rows, label_rows = (chosen.reshape(-1, *[1] * (t.ndim - 1)) for t in (inputs, labels))
        return changed.where(rows, inputs), relabelled.where(label_rows, labels)
