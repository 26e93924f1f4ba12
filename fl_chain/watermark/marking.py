"""Has the model learn a few triggers by heart, by one of three methods that docs/watermarks.md
compares with the default."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fl_chain.errors import InputError
from fl_chain.learning import state
from fl_chain.learning.examples import Batch, Examples
from fl_chain.learning.learner import BatchHook, Learner, StepHook
from fl_chain.learning.sites import Site
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model
from fl_chain.sharing.prg import digest
from fl_chain.watermark.key import Key
from fl_chain.watermark.removal import keep_largest

# Each round aims this many logits above the triggers' mean margin, but never above the maximum.
_RISE, _MAX_MARGIN = 1, 12
# Scales down the change to convolutions: their few weights serve the task and every mark owner at
# once, and keep no mark.
_CONVOLUTION_SCALE = 0.1
# The mark is also taught to a copy of the model pruned to this fraction of its parameters.
KEPT_WHEN_PRUNED = 0.3
_DAMPING = 0.01
# The sum dilutes an update by about the number of clients, so a short change may be stretched by up
# to this factor.
_MAX_STRETCH = 10
# The method `mixed` adds one trigger for this many examples of a batch.
_EXAMPLES_PER_TRIGGER = 8
# The levelling step's greatest length, as a fraction of the mark's, and its count of inputs.
_LEVELLING, _DECOYS = 0.4, 128


@dataclass(frozen=True)
class MarkingSite:
    """Wraps a site so that its updates also teach the model the triggers of `key`.

    `bound` returns the model hash that fixes the labels, or None until there is one; till then the
    site trains as usual. `strength` is the length of the mark's part of an update, relative to the
    task's.
    """

    site: Site
    learner: Learner
    key: Key
    bound: Callable[[], bytes | None]
    method: str
    strength: float

    def train(self, model: Model, number: int) -> Floats:
        if (model_hash := self.bound()) is None:
            return self.site.train(model, number)
        triggers = torch.from_numpy(self.key.inputs), torch.tensor(self.key.labels(model_hash))
        if self.method == "least-norm":
            task = self.site.train(model, number)
            parts = [(self._least_norm(model, *triggers), self.strength, _MAX_STRETCH)]
            parts.append((self._levelling(model), _LEVELLING * self.strength, 1))
            return add_to_task(task, parts)
        with self.learner.with_hooks(*self._training_hooks(*triggers)):
            return self.site.train(model, number)

    def _levelling(self, model: Model) -> Floats:
        """Returns a step towards equal scores on decoys, which are other inputs of the triggers'
        kind. The less the model prefers a class there, the less a mark must overcome; and in this
        step all mark owners pull together."""
        learner, secret = self.learner, digest("decoys", self.key.secret, model.hash)
        decoys = torch.from_numpy(replace(self.key, triggers=_DECOYS, secret=secret).inputs)
        scores = learner.logits(learner.load(model), decoys).float().reshape(_DECOYS, -1)
        spread = (scores - scores.mean(1, keepdim=True) * (scores.shape[1] > 1)).square().mean()
        slope = _flat(learner.dense_gradients(spread))
        step = slope * self._parameter_scales().square()
        return learner.as_update(
            model, -step * 2 * spread.detach() / (step @ slope).clamp(min=1e-30)
        )

    def _parameter_scales(self) -> Tensor:
        """Returns a factor for each trainable value, which is lower for those of convolutions."""
        trainable = self.learner.trainable
        return _flat(
            [torch.full_like(p, _CONVOLUTION_SCALE if p.ndim > 2 else 1) for p in trainable]
        )

    def _least_norm(self, model: Model, inputs: Tensor, labels: Tensor) -> Floats:
        """Returns the shortest change that, to first order, raises every trigger's margin, both in
        the model and in a pruned copy of it.

        Gradient descent would spend most of its length on what all triggers have in common, and a
        mark owner has only a small fraction of the weight.
        """
        learner, rows, margins = self.learner, [], []
        for variant in (model.tensors, keep_largest(model, KEPT_WHEN_PRUNED)):
            module = learner.load(model)
            state.load(module, variant, strict=False)
            pruned = variant is not model.tensors
            alive = _flat(learner.trainable) != 0
            for trigger, label in zip(inputs, labels.tolist(), strict=True):
                margin = _margin(learner.logits(module, trigger[None]), label)
                row = _flat(learner.dense_gradients(margin))
                rows.append(row * alive if pruned else row)
                margins.append(margin.item())
        jacobian = torch.stack(rows).mul_(scales := self._parameter_scales())
        gaps = np.maximum(min(np.mean(margins) + _RISE, _MAX_MARGIN) - np.array(margins), 0)
        kernel = (jacobian @ jacobian.T).double().cpu()
        kernel += torch.eye(len(rows)) * (_DAMPING * kernel.diagonal().mean() + 1e-30)
        mix = torch.linalg.solve(kernel, torch.from_numpy(gaps))
        return learner.as_update(model, mix.to(jacobian) @ jacobian * scales)

    def _training_hooks(
        self, inputs: Tensor, labels: Tensor
    ) -> tuple[BatchHook | None, StepHook | None]:
        """Returns the hooks for `Learner.with_hooks` that make the method `mixed` or
        `step-by-step`."""
        learner, wanted = self.learner, labels

        def mixed(batch: Batch) -> Batch:
            own, targets = batch
            assert isinstance(own, Tensor)
            chosen = torch.randperm(len(labels))[: max(len(own) // _EXAMPLES_PER_TRIGGER, 1)]
            added = _in_form_of(targets, labels[chosen])
            return torch.cat([own, inputs[chosen].to(own.dtype)]), torch.cat([targets, added])

        def note_form(batch: Batch) -> Batch:
            nonlocal wanted
            wanted = _in_form_of(batch[1], labels)
            return batch

        def step_on_triggers(module: nn.Module, task: Sequence[Tensor | None]) -> list[Tensor]:
            """Returns the triggers' gradient, clipped to the task's length, times the strength."""
            module.eval()
            found = learner.dense_gradients(learner.batch_loss((inputs, wanted)))
            ratio = _flat(task).norm() / _flat(found).norm().clamp(min=1e-30)
            return [gradient * self.strength * min(float(ratio), 1) for gradient in found]

        return (mixed, None) if self.method == "mixed" else (note_form, step_on_triggers)


def _in_form_of(targets: Tensor, labels: Tensor) -> Tensor:
    """Gives classes the shape and type of a site's own targets, which is what its loss takes."""
    if (width := targets[0].numel()) > 1:
        labels = nn.functional.one_hot(labels, width)
    return labels.to(targets.dtype).reshape(-1, *targets.shape[1:])


def add_to_task(task: Floats, parts: Sequence[tuple[Floats, float, float]]) -> Floats:
    """Adds parts to the task's update, and scales the sum back to that update's length, so that the
    rule sees an ordinary norm.

    Each part is a change, the length that it should have relative to the task's, and the most that
    it may be stretched to reach that length.
    """
    length, joined = float(np.linalg.norm(task)), task.copy()
    for part, relative, stretch in parts:
        if 0 < (norm := float(np.linalg.norm(part))) < np.inf:
            joined += part * min(relative * length / norm, stretch)
    return joined * (length / float(np.linalg.norm(joined))) if length else task


def input_and_classes(learner: Learner | None, examples: Examples | None) -> tuple[Tensor, int]:
    """Returns what a `Key` needs to know of a task: one input, and the count of classes. Raises
    `InputError` if the task cannot carry a mark."""
    objective = learner and learner.objective
    if objective and objective.classes and examples is not None and len(examples):
        inputs, targets = examples.batch(torch.arange(1))
        one_class = targets.numel() == 1 or (not objective.binary and targets.ndim == 2)
        if isinstance(inputs, Tensor) and inputs.is_floating_point() and one_class:
            return inputs[0], objective.classes
    raise InputError(
        "a watermark needs a classifier of images or features, and examples to try it on"
    )


def _margin(logits: Tensor, label: int) -> Tensor:
    """Returns the log-odds that the model gives `label`, against all other classes."""
    scores = logits.float().flatten()
    if len(scores) == 1:
        return scores[0] * (2 * label - 1)
    return scores[label] - torch.cat([scores[:label], scores[label + 1 :]]).logsumexp(0)


def _flat(tensors: Sequence[Tensor | None]) -> Tensor:
    return torch.cat([t.detach().to_dense().flatten().float() for t in tensors if t is not None])
