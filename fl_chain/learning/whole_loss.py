"""Works out the loss of a whole test set from its batches."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_chain.learning.calling import scores_in
from fl_chain.learning.objective import Objective, is_torchs, kind_of, option_of
from fl_chain.scores import finite

# The losses whose mean is by the weights of the targets' classes, and not by their count.
_BY_CLASS_WEIGHTS = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)
# The most outputs that are kept, for a loss of unknown formula.
_MOST_KEPT = 2**24


class WholeLoss:
    """Gives what the `objective`'s loss would for all batches at once.

    The way in which torch's losses add up is known. A user's own function is called once on all
    outputs, where those are tensors that join and fit. Any other loss is taken for a mean.
    """

    def __init__(self, objective: Objective | None = None) -> None:
        self._objective = objective
        self._total = self._weight = 0.0
        self._is_sum, self._class_weights = False, None
        self._kept: list[tuple[Tensor, Tensor]] | None = None
        self._room = _MOST_KEPT
        if objective is None or not callable(function := objective.function):
            return
        if is_torchs(function):
            self._is_sum = option_of(function, "reduction") == "sum"
            if kind_of(function) in _BY_CLASS_WEIGHTS:
                self._class_weights = option_of(function, "weight")
        elif objective.reading:  # without one it may compare all pairs, which would fill the memory
            self._kept = []

    def add(self, loss: Tensor, count: int, outputs: Any = None, targets: Any = None) -> None:
        """Takes a batch's `loss`, for which `count` examples or targets counted."""
        if weight := self._weight_of(count, outputs, targets):
            self._total += loss.item() * weight
            self._weight += weight
        if self._kept is not None and self._can_join(outputs, targets):
            self._kept.append((outputs.clone(), targets))
            self._room -= outputs.numel()
        else:
            self._kept = None

    def value(self) -> float | None:
        """The loss. None if nothing counted, or if it is not finite."""
        if not self._weight:
            return None
        if self._objective and self._kept:
            outputs, targets = (torch.cat(parts) for parts in zip(*self._kept, strict=True))
            loss = self._objective.loss(outputs, targets).item()
        else:
            loss = self._total if self._is_sum else self._total / self._weight
        return finite(loss)

    def _weight_of(self, count: int, outputs: Any, targets: Any) -> float:
        if self._is_sum:
            return 1
        reading = self._objective.reading if self._objective else None
        if self._class_weights is None or reading is None or reading.one_hot:
            return count
        classes = reading.shaped(scores_in(outputs), targets)[1]
        return float(self._class_weights[classes[reading.counts(classes)]].sum())

    def _can_join(self, outputs: Any, targets: Any) -> bool:
        batch = outputs, targets
        if not all(isinstance(part, Tensor) and part.ndim for part in batch):
            return False
        first = self._kept[0] if self._kept else batch
        is_alike = all(a.shape[1:] == b.shape[1:] for a, b in zip(batch, first, strict=True))
        return is_alike and outputs.numel() <= self._room
