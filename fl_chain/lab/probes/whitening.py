"""Turns a record into a probe: a vector that its gradient lies along, and that others' do not.

A record's plain gradient resembles those of all its class. Whitening divides out what gradients
have in common, and leaves what is the record's own. It is done in one dense layer, where a gradient
is an outer product, so that each of the two factors can be whitened alone.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_chain.errors import InputError
from fl_chain.lab.probes.views import Records, Vector
from fl_chain.learning.learner import Learner
from fl_chain.learning.state import tensors_of
from fl_chain.protocol.model import Model

_WIDEST = 4096
_BATCH = 1024
# Pulls are whitened less than inputs, as they shift while a site trains.
_PULL_RIDGE = 10


@dataclass(frozen=True)
class Gradients:
    """A matrix in the shape of a dense layer for each record: the outer product of its `pulls` and
    its `inputs`. The pulls point the way that training moves the layer's outputs."""

    inputs: Tensor
    pulls: Tensor

    def __getitem__(self, rows: slice | Tensor) -> "Gradients":
        return Gradients(self.inputs[rows], self.pulls[rows])

    def matrix(self, row: int) -> Tensor:
        return torch.outer(self.pulls[row], self.inputs[row])

    def total(self) -> Tensor:
        return self.pulls.T @ self.inputs

    def along(self, matrix: Tensor) -> Tensor:
        """Each record's inner product with one matrix."""
        return (self.inputs @ matrix.T * self.pulls).sum(1)

    def paired(self, others: "Gradients") -> Tensor:
        """Each record's inner product with the same row of `others`."""
        return (self.inputs * others.inputs).sum(1) * (self.pulls * others.pulls).sum(1)


class Layer:
    """The dense layer that probes live in: the model's largest that takes one row a record."""

    def __init__(self, learner: Learner, model: Model, sample: Records) -> None:
        self._learner, self._dimension = learner, model.dimension
        module = learner.load(model)
        dense = [
            layer
            for layer in module.modules()
            if isinstance(layer, nn.Linear)
            and layer.weight.requires_grad
            and max(layer.weight.shape) <= _WIDEST
            and [x.shape[:-1] for x, _ in self._run(module, layer, sample)[1]] == [(len(sample),)]
        ]
        if not dense:
            raise InputError(
                f"the probes need a model with a trained torch.nn.Linear of at most {_WIDEST} "
                "inputs and outputs, which takes one row for each record"
            )
        self._layer = max(dense, key=lambda layer: layer.weight.numel())
        self._weights = self._coordinates(model, self._layer.weight)
        bias = self._layer.bias
        self._biases = (
            self._coordinates(model, bias) if bias is not None and bias.requires_grad else None
        )

    def gradients(self, model: Model, records: Records) -> Gradients:
        module, objective = self._learner.load(model), self._learner.objective
        assert objective is not None
        inputs, pulls = [], []
        for start in range(0, len(records), _BATCH):
            batch = records[start : start + _BATCH]
            scores, [(taken, given)] = self._run(module, self._layer, batch)
            loss = objective.loss(scores, batch.targets) * len(batch)
            inputs.append(functional.pad(taken, (0, int(self._biases is not None)), value=1.0))
            pulls.append(-torch.autograd.grad(loss, given)[0])
        return Gradients(torch.cat(inputs).float(), torch.cat(pulls).float())

    def part_of(self, update: Vector) -> Tensor:
        """The layer's part of an update, as a matrix whose last column is the bias."""
        spans = filter(None, (self._weights, self._biases))
        columns = [update[span].reshape(self._layer.out_features, -1) for span in spans]
        return torch.from_numpy(np.concatenate(columns, axis=1, dtype=np.float32))

    def as_direction(self, matrix: Tensor) -> Vector:
        """An update of length 1 that is along `matrix` in this layer, and zero elsewhere. A matrix
        of zeros, which asks nothing, gives equal values."""
        if not (length := float(matrix.norm())) > 0:
            return np.full(self._dimension, self._dimension**-0.5, np.float32)
        update = np.zeros(self._dimension, np.float32)
        update[self._weights] = matrix[:, : self._layer.in_features].flatten().numpy()
        if self._biases:
            update[self._biases] = matrix[:, -1].numpy()
        return update / np.float32(length)

    def _run(
        self, module: nn.Module, layer: nn.Module, records: Records
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Returns the model's outputs, and the input and output of each call of `layer`."""
        calls = []

        def keep(_: nn.Module, taken: tuple[Tensor, ...], given: Tensor) -> Tensor:
            calls.append((taken[0].detach(), given))
            return given.clone()  # the next layer may work in place

        with layer.register_forward_hook(keep):
            return self._learner.outputs(module, records.inputs), calls

    def _coordinates(self, model: Model, parameter: Tensor) -> slice:
        """Finds where a parameter lies in an update, by changing it alone."""
        module = self._learner.load(model)
        with torch.no_grad():
            parameter.add_(1 + parameter.abs())
        changed = np.flatnonzero(model.update_to(tensors_of(module)))
        return slice(changed[0], changed[-1] + 1)


class _Moments:
    """The second moments of some rows, scaled so that their mean along an axis is 1."""

    def __init__(self, rows: Tensor) -> None:
        moments = (rows.T @ rows).double()
        self._moments = moments / moments.diagonal().mean().clamp(min=1e-300)
        self._inverses: dict[float, Tensor] = {}

    def whiten(self, rows: Tensor, ridge: float) -> Tensor:
        """Divides rows by the moments plus `ridge`. A large ridge leaves their direction alone."""
        if ridge not in self._inverses:
            ridged = self._moments + ridge * torch.eye(len(self._moments))
            self._inverses[ridge] = torch.linalg.inv(ridged).float()
        return rows @ self._inverses[ridge]


class Whitener:
    """Whitens gradients by the moments of records like the sites'.

    A first layer's inputs are the same in every round, so the costly work on inputs is kept for as
    long as they do not change.
    """

    def __init__(self) -> None:
        self._inputs = torch.empty(0)
        self._kept: dict[float, tuple[Tensor, Tensor]] = {}

    def fit(self, similar: Gradients) -> None:
        if not torch.equal(similar.inputs, self._inputs):
            self._inputs, self._of_inputs = similar.inputs, _Moments(similar.inputs)
            self._kept.clear()
        self._of_pulls = _Moments(similar.pulls)

    def records(self, gradients: Gradients, ridge: float) -> Gradients:
        plain, whitened = self._kept.get(ridge, (torch.empty(0), torch.empty(0)))
        if not torch.equal(plain, gradients.inputs):
            whitened = self._of_inputs.whiten(gradients.inputs, ridge)
            self._kept[ridge] = gradients.inputs, whitened
        return Gradients(whitened, self._of_pulls.whiten(gradients.pulls, _PULL_RIDGE * ridge))

    def matrices(self, matrices: Tensor, ridge: float) -> Tensor:
        by_inputs = self._of_inputs.whiten(matrices, ridge)
        return self._of_pulls.whiten(by_inputs.mT, _PULL_RIDGE * ridge).mT
