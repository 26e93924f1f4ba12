"""Trains and tests a torch module on the weights of a committed model."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from fl_chain.errors import InputError
from fl_chain.learning.examples import Examples, read_all
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model, Tensors


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Makes torch's randomness depend on `key` alone, and restores the caller's afterwards."""
    with torch.random.fork_rng(devices=[]):
        seed = np.random.SeedSequence([len(key), *key]).generate_state(1, np.uint64)
        torch.default_generator.manual_seed(int(seed[0]))
        yield


class Learner:
    """Reuses one module: each call first loads the model that it is given."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"the model must be a torch.nn.Module, not {type(module).__name__}")
        self._trainable = [p for p in module.parameters() if p.requires_grad]
        if not self._trainable:
            raise InputError("the model has no parameter to train")
        self._module = module

    def snapshot(self) -> Model:
        tensors = self._tensors()
        return Model.of(tensors, [name for name in tensors if name.endswith("running_var")])

    def load(self, model: Model) -> nn.Module:
        state = {name: torch.from_numpy(tensor) for name, tensor in model.tensors.items()}
        self._module.load_state_dict(state)
        return self._module.eval()

    def count_classes(self, examples: Examples) -> int:
        """How many scores the model gives an input."""
        with torch.no_grad():
            self._module.eval()
            return self._scores(*examples.batch(torch.arange(1))).shape[1]

    def train(
        self, model: Model, examples: Examples, *, rate: float, batch: int, epochs: int
    ) -> Floats:
        """The update that SGD on the cross-entropy makes."""
        self.load(model).train()
        for _ in range(epochs if len(examples) else 0):
            batches = list(torch.split(torch.randperm(len(examples)), batch))
            if batch > 1 and len(batches[-1]) == 1:  # BatchNorm cannot train on one example
                batches[-2:] = [torch.cat(batches[-2:])]
            for indices in batches:
                inputs, labels = examples.batch(indices)
                loss = nn.functional.cross_entropy(self._scores(inputs, labels), labels)
                gradients = torch.autograd.grad(loss, self._trainable, allow_unused=True)
                with torch.no_grad():
                    for parameter, gradient in zip(self._trainable, gradients, strict=True):
                        if gradient is not None:
                            parameter.add_(gradient, alpha=-rate)
        return model.update_to(self._tensors())

    def accuracy(self, model: Model, examples: Examples) -> float:
        self.load(model)
        right = 0
        with torch.no_grad():
            for inputs, labels in read_all(examples):
                right += int((self._scores(inputs, labels).argmax(1) == labels).sum())
        return right / len(examples)

    def _scores(self, inputs: Tensor, labels: Tensor) -> Tensor:
        try:
            scores = self._module(inputs)
        except (RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"the model cannot take {inputs.dtype} inputs of shape {tuple(inputs.shape)}: "
                + cause
            ) from error
        if not isinstance(scores, Tensor) or scores.ndim != 2 or scores.shape[1] < 2:
            raise InputError("the model must give each input a score for each of 2 or more classes")
        low, high = map(int, labels.aminmax())
        if low < 0 or high >= scores.shape[1]:
            raise InputError(
                f"the data has the class {low if low < 0 else high}, but the model scores only "
                f"classes 0 to {scores.shape[1] - 1}"
            )
        return scores

    def _tensors(self) -> Tensors:
        tensors = {}
        for name, tensor in self._module.state_dict().items():
            if tensor.dtype == torch.bfloat16 or tensor.is_complex() or not tensor.is_cpu:
                raise InputError(
                    f"the model's {name} is {tensor.dtype} on {tensor.device}: use float16, "
                    "float32 or float64, on the CPU"
                )
            tensors[name] = tensor.numpy()
        return tensors
