"""Simulates a thief's attempts to remove a model's marks: pruning, quantisation, fine-tuning and
distillation."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fl_chain.learning.examples import DatasetExamples, Examples, read_all
from fl_chain.learning.learner import Learner
from fl_chain.learning.objective import Objective, usual_loss
from fl_chain.learning.randomness import seeded
from fl_chain.protocol.model import Model, Tensors, is_float

_FINE_TUNING_EPOCHS, _DISTILLING_EPOCHS = 5, 20


def keep_largest(model: Model, fraction: float) -> Tensors:
    """Prunes a model by magnitude: it keeps this `fraction` of all the parameters together,
    and sets the others to zero."""
    names = _weights(model)
    magnitudes = np.abs(
        np.concatenate([model.tensors[name].ravel() for name in names], dtype=np.float32)
    )
    least = np.partition(magnitudes, dropped := int(len(magnitudes) * (1 - fraction)))[dropped]
    tensors = dict(model.tensors)
    for name in names:
        tensor = tensors[name]
        tensors[name] = np.where(np.abs(tensor) >= least, tensor, np.zeros_like(tensor))
    return tensors


def quantise(model: Model) -> Tensors:
    """Rounds each tensor of weights to 255 evenly spaced levels, as 8-bit quantisation does."""
    tensors = dict(model.tensors)
    for name in _weights(model):
        values = tensors[name].astype(np.float32)
        unit = np.abs(values).max() / 127 or 1
        tensors[name] = np.asarray(np.rint(values / unit) * unit, tensors[name].dtype)
    return tensors


@dataclass(frozen=True)
class Thief:
    """Someone who has stolen `model` and tries to remove its marks, with a `learner` of the same
    architecture and `examples` of their own."""

    model: Model
    learner: Learner
    examples: Examples

    def attempts(self, fresh: Model) -> Iterator[tuple[str, Model]]:
        """Yields each attempt's name and the model that it makes. `fresh` is an untrained model, to
        distil into."""
        for percent in range(100, 0, -10):
            yield (
                f"keep {percent}%",
                Model.of(keep_largest(self.model, percent / 100), self.model.layout),
            )
        yield "8 bits", Model.of(quantise(self.model), self.model.layout)
        yield "fine-tuning", _trained(self.learner, self.model, self.examples, _FINE_TUNING_EPOCHS)
        yield (
            "distillation",
            _trained(self._student(), fresh, self._distillation_examples(), _DISTILLING_EPOCHS),
        )

    def _student(self) -> Learner:
        """The learner with a built-in loss, as a user's own may not take probabilities as
        targets."""
        student = copy.copy(self.learner)
        if reading := student.objective and student.objective.reading:
            student.objective = Objective(usual_loss(reading), reading)
            student.recipe = replace(student.recipe, step=None, function=None)
        return student

    def _distillation_examples(self) -> Examples:
        """Returns the thief's inputs, with the stolen model's probabilities as their targets."""
        module, inputs, targets = self.learner.load(self.model), list[Tensor](), []
        with torch.no_grad():
            for batch, _ in read_all(self.examples):
                assert isinstance(batch, Tensor)
                scores = self.learner.logits(module, batch).float().cpu().reshape(len(batch), -1)
                inputs.append(batch)
                targets.append(scores.softmax(1) if scores.shape[1] > 1 else scores.sigmoid())
        return DatasetExamples(TensorDataset(torch.cat(inputs), torch.cat(targets)), "the thief's")


def _trained(learner: Learner, model: Model, examples: Examples, passes: int) -> Model:
    with seeded(passes):
        for number in range(-(-passes // learner.recipe.epochs)):
            model = model.moved_by(learner.train(model, examples, number + 1))
    return model


def _weights(model: Model) -> list[str]:
    """Names the finite float tensors, other than running statistics."""
    statistics = {*model.layout.statistics, *model.layout.statistics.values()}
    tensors = model.tensors.items()
    return [n for n, t in tensors if is_float(t) and n not in statistics and np.isfinite(t).all()]
