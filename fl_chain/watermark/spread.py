"""The default way to mark: many triggers, each of whose scores leans a little towards its label.

A mark owner has a small fraction of each step. That is too little to overturn a model's answers
soon, but slight leans add up over the triggers, as in spread-spectrum signalling.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import sqrt

import numpy as np
import torch
from torch import Tensor, nn

from fl_chain.learning import state
from fl_chain.learning.learner import Learner
from fl_chain.learning.sites import Site
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model
from fl_chain.watermark.key import Key
from fl_chain.watermark.marking import KEPT_WHEN_PRUNED, add_to_task
from fl_chain.watermark.removal import keep_largest

TRIGGERS = 256
# In the first rounds all honest updates agree, and one with a whole mark in it would stand out.
_WARM_UP_ROUNDS = 6
# Marking fades out as the lean nears this many standard deviations, or this much of the greatest
# that the triggers allow. It begins to fade this far below.
_ENOUGH, _ENOUGH_OF_GREATEST, _FADE = 30, 0.9, 0.2
# A tensor with fewer values than this gets less of the change, as it holds little of many marks.
_ROOMY = 4096
_LEADING_AXES = 4
_BATCH = 64


def warm_up(number: int) -> float:
    """The share of its strength that a mark has in the round that makes this model."""
    return min((number - 1) / _WARM_UP_ROUNDS, 1)


@dataclass
class SpreadSite:
    """Wraps a site so that its updates also make the model lean towards the labels of `key`.

    Its fields mean what those of `MarkingSite` do.
    """

    site: Site
    learner: Learner
    key: Key
    bound: Callable[[], bytes | None]
    strength: float
    # The last two models that it was given. Without them it marks all the same.
    _seen: list[Model] = field(default_factory=list, init=False, repr=False)

    def train(self, model: Model, number: int) -> Floats:
        task = self.site.train(model, number)
        if not self._seen or self._seen[-1].hash != model.hash:
            self._seen = [*self._seen[-1:], model]
        if (model_hash := self.bound()) is None:
            return task
        lean, change = self._ascent(model, torch.tensor(self.key.labels(model_hash)))
        greatest = sqrt(self.key.triggers * (self.key.classes - 1))
        lacking = 1 - lean / min(_ENOUGH, _ENOUGH_OF_GREATEST * greatest)
        share = min(warm_up(number), lacking / _FADE)
        if not share > 0:
            return task
        onward = self._onward(task)
        return onward + add_to_task(task - onward, [(change, share * self.strength, np.inf)])

    def _onward(self, task: Floats) -> Floats:
        """Returns the part of the task's update that lies along the model's last step. The mark
        leaves it whole: it is what the clients agree on, and the filter measures it."""
        step = self._seen[0].update_to(self._seen[-1].tensors)
        return step * float(step @ task) / (float(step @ step) or 1)

    def _ascent(self, model: Model, labels: Tensor) -> tuple[float, Floats]:
        """Returns the mark's lean, and a change that raises it, both in the model and in a pruned
        copy. The lean is the lower of the two."""
        module = self.learner.load(model)
        whole, slopes = self._lean(module, labels)
        state.load(module, keep_largest(model, KEPT_WHEN_PRUNED), strict=False)
        pruned, more = self._lean(module, labels)
        parts = (_spread_out(one + other) for one, other in zip(slopes, more, strict=True))
        change = torch.cat([part.flatten() for part in parts])
        return min(whole, pruned), self.learner.as_update(model, change / (change.norm() + 1e-30))

    def _lean(self, module: nn.Module, labels: Tensor) -> tuple[float, list[Tensor]]:
        """Returns by how many standard deviations the labels' scores lie above chance, and the
        gradient of that. It runs a batch at a time, so that memory is as in training."""
        batches = torch.split(torch.from_numpy(self.key.inputs), _BATCH)
        with torch.no_grad():
            scores = torch.cat([self._scores(module, batch) for batch in batches])
        centred = scores.requires_grad_() - scores.mean(0)
        centred = centred - centred.mean(1, keepdim=True)
        deviation = (centred.square().mean(1).sum() + 1e-30).sqrt()
        lean = centred[torch.arange(len(labels)), labels].sum() / deviation
        (by_score,) = torch.autograd.grad(lean, scores)

        slopes = [torch.zeros_like(p, dtype=torch.float32) for p in self.learner.trainable]
        for batch, weights in zip(batches, torch.split(by_score, _BATCH), strict=True):
            found = self.learner.dense_gradients((self._scores(module, batch) * weights).sum())
            slopes = [slope + part for slope, part in zip(slopes, found, strict=True)]
        return lean.item(), slopes

    def _scores(self, module: nn.Module, batch: Tensor) -> Tensor:
        logits = self.learner.logits(module, batch).float().reshape(len(batch), -1)
        return logits if logits.shape[1] > 1 else torch.cat([-logits, logits], 1)


def _spread_out(slope: Tensor) -> Tensor:
    """Turns a tensor's gradient into its part of the change.

    Every key's gradient is largest along the same few axes. There the marks would drown one
    another, and their owners would look like a bloc to the filter. So the leading singular values
    are cut down to the next one.
    """
    slope = slope.nan_to_num(0, 0, 0) * min(sqrt(slope.numel() / _ROOMY), 1)
    if slope.ndim < 2 or not slope.any():
        return slope
    matrix = slope.flatten(1)
    side = min(matrix.shape)
    left, values, right = torch.svd_lowrank(matrix, min(4 * _LEADING_AXES, side))
    excess = (values - values[min(_LEADING_AXES, side // 4)]).clamp(min=0)
    return matrix - left * excess @ right.T
