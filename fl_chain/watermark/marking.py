"""Three ways for an owner to teach the model its triggers; docs/watermarks.md compares them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fl_chain.errors import InputError
from fl_chain.learning import state
from fl_chain.learning.examples import Batch, Examples
from fl_chain.learning.learner import Follow, Learner, Widen
from fl_chain.learning.sites import Site
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model
from fl_chain.sharing.prg import digest
from fl_chain.watermark.key import Key
from fl_chain.watermark.removal import keep_largest

# In logits: each round aims this far above the triggers' mean margin, up to the most.
_RISE, _MOST_MARGIN = 1, 12
# A convolution's few weights serve the task and every owner at once, and keep no mark.
_CONVOLUTION_SHARE = 0.1
_KEPT_WHEN_PRUNED = 0.3
_DAMPING = 0.01
# One update counts for about one in as many clients, so a short mark may be stretched this far.
_MOST_STRETCH = 10
_MIXED_SHARE = 8
_LEVELLING, _DECOYS = 0.4, 128


@dataclass(frozen=True)
class MarkingSite:
    """`bound` gives the hash that the labels follow from; None before there is one. `strength` is
    the mark's length beside the task's."""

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
            parts = [(self._shortest(model, *triggers), self.strength, _MOST_STRETCH)]
            parts.append((self._levelling(model), _LEVELLING * self.strength, 1))
            return _joined(task, parts)
        with self.learner.assisted(*self._assistance(*triggers)):
            return self.site.train(model, number)

    def _levelling(self, model: Model) -> Floats:
        """A step towards equal scores on other inputs of the triggers' kind. The less the model
        prefers a class there, the less a mark must overcome; and here all owners pull together."""
        learner, secret = self.learner, digest("decoys", self.key.secret, model.hash)
        decoys = torch.from_numpy(replace(self.key, triggers=_DECOYS, secret=secret).inputs)
        scores = learner.outputs(learner.load(model), decoys).float().reshape(_DECOYS, -1)
        spread = (scores - scores.mean(1, keepdim=True) * (scores.shape[1] > 1)).square().mean()
        slope = _flat(torch.autograd.grad(spread, learner.trainable, materialize_grads=True))
        step = slope * self._shares().square()
        return learner.as_update(
            model, -step * 2 * spread.detach() / (step @ slope).clamp(min=1e-30)
        )

    def _shares(self) -> Tensor:
        trainable = self.learner.trainable
        return _flat(
            [torch.full_like(p, _CONVOLUTION_SHARE if p.ndim > 2 else 1) for p in trainable]
        )

    def _shortest(self, model: Model, inputs: Tensor, labels: Tensor) -> Floats:
        """The shortest change that, to first order, raises every trigger's margin: in the model,
        and in a pruned copy of it. Gradient descent spends most of its length on what all triggers
        have in common, and an owner has only a sliver of the weight."""
        learner, rows, margins = self.learner, [], []
        for variant in (model.tensors, keep_largest(model, _KEPT_WHEN_PRUNED)):
            module = learner.load(model)
            state.load(module, variant)
            pruned = variant is not model.tensors
            alive = _flat(learner.trainable) != 0
            for trigger, label in zip(inputs, labels.tolist(), strict=True):
                margin = _margin(learner.outputs(module, trigger[None]), label)
                row = _flat(torch.autograd.grad(margin, learner.trainable, materialize_grads=True))
                rows.append(row * alive if pruned else row)
                margins.append(margin.item())
        jacobian = torch.stack(rows).mul_(share := self._shares())
        gaps = np.maximum(min(np.mean(margins) + _RISE, _MOST_MARGIN) - np.array(margins), 0)
        kernel = (jacobian @ jacobian.T).double().cpu()
        kernel += torch.eye(len(rows)) * (_DAMPING * kernel.diagonal().mean() + 1e-30)
        mix = torch.linalg.solve(kernel, torch.from_numpy(gaps))
        return learner.as_update(model, mix.to(jacobian) @ jacobian * share)

    def _assistance(self, inputs: Tensor, labels: Tensor) -> tuple[Widen | None, Follow | None]:
        learner = self.learner

        def mixed(batch: Batch) -> Batch:
            own, targets = batch
            assert isinstance(own, Tensor)
            chosen = torch.randperm(len(labels))[: max(len(own) // _MIXED_SHARE, 1)]
            added = labels[chosen].to(targets.dtype).reshape(-1, *targets.shape[1:])
            return torch.cat([own, inputs[chosen].to(own.dtype)]), torch.cat([targets, added])

        def step_on_triggers(module: nn.Module, task: Sequence[Tensor | None]) -> list[Tensor]:
            """Clipped to the length of the task's gradient, times the strength."""
            assert learner.objective is not None
            loss = learner.objective.loss(learner.outputs(module.eval(), inputs), labels)
            found = torch.autograd.grad(loss, learner.trainable, materialize_grads=True)
            ratio = _flat(task).norm() / _flat(found).norm().clamp(min=1e-30)
            return [gradient * self.strength * min(float(ratio), 1) for gradient in found]

        return (mixed, None) if self.method == "mixed" else (None, step_on_triggers)


def _joined(task: Floats, parts: Sequence[tuple[Floats, float, float]]) -> Floats:
    """Each part has a length beside the task's, and the most that it may be stretched to reach it.
    The whole is as long as the task's update alone, so that the filter sees an ordinary norm."""
    length, joined = float(np.linalg.norm(task)), task.copy()
    for part, share, stretch in parts:
        if 0 < (needed := float(np.linalg.norm(part))) < np.inf:
            joined += part * min(share * length / needed, stretch)
    return joined * (length / float(np.linalg.norm(joined))) if length else task


def key_shape(learner: Learner | None, examples: Examples | None) -> tuple[tuple[int, ...], int]:
    """The shape of an input, and the count of classes."""
    objective = learner and learner.objective
    if objective and objective.classes and examples is not None and len(examples):
        inputs, targets = examples.batch(torch.arange(1))
        one_class = targets.numel() == 1 or (not objective.binary and targets.ndim == 2)
        if isinstance(inputs, Tensor) and inputs.is_floating_point() and one_class:
            return tuple(inputs.shape[1:]), objective.classes
    raise InputError(
        "a watermark needs a classifier of images or features, and examples to try it on"
    )


def _margin(outputs: Tensor, label: int) -> Tensor:
    scores = outputs.float().flatten()
    if len(scores) == 1:
        return scores[0] * (2 * label - 1)
    return scores[label] - torch.cat([scores[:label], scores[label + 1 :]]).logsumexp(0)


def _flat(tensors: Sequence[Tensor | None]) -> Tensor:
    return torch.cat([t.detach().to_dense().flatten().float() for t in tensors if t is not None])
