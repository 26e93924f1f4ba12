"""Gathers the evidence for how a model's outputs are to be read: from the targets' values, from the
operations that made the outputs, and from the direction in which a loss pushes them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fl_chain.learning.reading import IGNORED, Reading, class_axes

# More distinct whole numbers than this are taken for a regression's values.
FEW_VALUES = 3
# The least fraction of a trial's targets that a loss must favour, to be taken for a classifier's.
_LEAST_AGREEMENT = 0.75
# The beginnings of the names of autograd's operations that leave a probability a probability.
_KEEPING = (
    *("Squeeze", "Unsqueeze", "View", "UnsafeView", "Reshape", "Select", "Slice", "Permute"),
    *("Transpose", "TBackward", "Clone", "Alias", "ToCopy", "Clamp", "Mean", "Upsample"),
)
# And of those that mix features by weights, behind which an activation says nothing of the outputs.
_MIXING = ("Addmm", "Mm", "Mv", "Bmm", "Linear", "Convolution", "Embedding")


@dataclass
class Survey:
    """Sums up the targets of all sites, for a model that gives one output for each."""

    whole: bool = True
    # Whether all lie from 0 to 1.
    in_unit: bool = True
    # The distinct values, until there are more than a few or one is not whole.
    values: set[float] = field(default_factory=set)
    # Whether some site has 0 and 1, and nothing else.
    has_yes_or_no_site: bool = False
    # The axes, of 1 and -1, along which all targets add up to 1, as one-hot rows do.
    row_axes: set[int] = field(default_factory=set)

    @classmethod
    def of(
        cls, sites: Iterable[Iterable[Tensor]], outputs: Tensor, ignored: int | None
    ) -> "Survey":
        """Reads each site's targets, in batches. Those that cannot fit `outputs` are left out."""
        axes = [1, -1][: outputs.ndim - 1]
        survey = cls(row_axes={axis for axis in axes if outputs.shape[axis] > 1})
        for site in sites:
            own = set[float]()
            for targets in site:
                if targets[0].numel() == outputs[0].numel():
                    targets = targets.reshape(-1, *outputs.shape[1:])
                if targets.ndim == outputs.ndim:
                    own |= survey._add(targets.float(), ignored)
                if not (survey.whole or survey.in_unit):
                    return survey
            survey.has_yes_or_no_site |= own == {0, 1}
        return survey

    @property
    def yes_or_no(self) -> bool:
        return self.whole and self.in_unit

    def _add(self, targets: Tensor, ignored: int | None) -> set[float]:
        self.row_axes = {axis for axis in self.row_axes if adds_to_one(targets, axis)}
        known = targets[targets.isfinite() & Reading("values", ignored=ignored).counts(targets)]
        self.whole &= bool((known == known.round()).all())
        self.in_unit &= in_unit(known)
        values = set(torch.unique(known)[: FEW_VALUES + 1].tolist())
        if len(self.values) <= FEW_VALUES:
            self.values |= values
        return values


def in_unit(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def adds_to_one(values: Tensor, axis: int) -> bool:
    tolerance = 0.03 if values.element_size() < 4 else 1e-3
    return in_unit(values) and bool(((values.float().sum(axis) - 1).abs() < tolerance).all())


def last_activation(outputs: Tensor) -> str | None:
    """Says whether `outputs` are those of a "sigmoid" or a "softmax", however reshaped."""
    node = outputs.grad_fn
    while node and node.name().startswith(_KEEPING):
        node = node.next_functions[0][0]
    return _activation(node) if node else None


def follows_activation(outputs: Tensor) -> bool:
    """Whether a sigmoid or a softmax comes after the last layer that made `outputs`."""
    waiting: list[Any] = [outputs.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen or node.name().startswith(_MIXING):
            continue
        if _activation(node):
            return True
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
    return False


def _activation(node: Any) -> str | None:
    names = ("sigmoid", "softmax")
    return next((name for name in names if node.name().lower().startswith(name)), None)


def classes_taught(loss: Tensor, scores: Tensor, targets: Tensor) -> Reading | None:
    """Finds the reading by which `loss` raises the score of each target's class, if there is one.
    That shows its class axis, its shift and what it ignores, whatever its formula."""
    if not (loss.requires_grad and scores.requires_grad):
        return None
    (slope,) = torch.autograd.grad(loss, scores, allow_unused=True, retain_graph=True)
    found = []
    for axis in class_axes(scores, targets) if slope is not None else ():
        taught, raised = (slope != 0).any(axis), slope.argmin(axis)
        for shift in range(1 + (scores.ndim == 3)):
            reading = Reading(
                "classes", scores.shape[axis], axis=axis, ignored=IGNORED, shift=shift
            )
            wanted = reading.shaped(slope, targets)[1]
            agreement = float((raised == wanted)[taught].float().mean())
            idle = wanted[~taught & (wanted != IGNORED)]
            skipped = {*idle.tolist()} - {*wanted[taught].tolist()}
            if scores.ndim > 2 and len(skipped) == 1:
                reading = replace(reading, ignored=skipped.pop())
            if agreement >= _LEAST_AGREEMENT:
                found.append(((agreement, -len(idle)), reading))
    found.sort(key=lambda candidate: candidate[0], reverse=True)
    is_tied = len(found) > 1 and found[0][0] == found[1][0]
    return found[0][1] if found and not is_tied else None
