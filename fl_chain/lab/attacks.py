"""Poisoning attacks. Each is what a hostile client does in place of honest training."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # settings are checked against ATTACKS before torch is loaded
    from torch import Tensor

    from fl_chain.learning.examples import Examples
    from fl_chain.protocol.encoding import Floats

    Train = Callable[[Examples], Floats]
    Attack = Callable[[Train, Examples, int], Floats]


@dataclass(frozen=True)
class _FlippedLabels:
    examples: Examples
    classes: int

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        inputs, labels = self.examples.batch(indices)
        return inputs, self.classes - 1 - labels


def label_flip(train: Train, examples: Examples, classes: int) -> Floats:
    """Trains with class y relabelled as classes − 1 − y."""
    return train(_FlippedLabels(examples, classes))


def sign_flip(train: Train, examples: Examples, classes: int) -> Floats:
    """Sends the opposite of its honest update."""
    return -train(examples)


ATTACKS: dict[str, Attack] = {"label-flip": label_flip, "sign-flip": sign_flip}
