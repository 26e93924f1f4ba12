"""Trains and tests a torch module on the weights of a committed model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from fl_chain.errors import InputError
from fl_chain.learning.examples import Examples
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model, Tensors


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Makes torch's randomness depend on `key` alone, and restores the caller's afterwards."""
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
    with torch.random.fork_rng(devices=range(gpus)):
        seed = np.random.SeedSequence([len(key), *key]).generate_state(1, np.uint64)
        torch.default_generator.manual_seed(int(seed[0]))
        if gpus:
            torch.cuda.manual_seed_all(int(seed[0]))
        yield


def find_device(name: str) -> torch.device:
    """`auto` is a GPU where there is one."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("train.device is cuda, but torch finds no GPU: use cpu or auto")
    return torch.device("cuda")


class Learner:
    """Reuses one module: each call first loads the model that it is given."""

    def __init__(self, module: nn.Module, device: str = "cpu") -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"the model must be a torch.nn.Module, not {type(module).__name__}")
        self._device = find_device(device)
        module.to(self._device)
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
        self,
        model: Model,
        examples: Examples,
        *,
        rate: float,
        batch: int,
        epochs: int,
        steps: int | None = None,
    ) -> Floats:
        """The update that SGD on the cross-entropy makes, in at most `steps` batches."""
        self.load(model).train()
        for indices in islice(_batches(len(examples), batch, epochs), steps):
            inputs, labels = examples.batch(indices)
            loss = self._loss(self._scores(inputs, labels), labels)
            gradients = torch.autograd.grad(loss, self._trainable, allow_unused=True)
            with torch.no_grad():
                for parameter, gradient in zip(self._trainable, gradients, strict=True):
                    if gradient is not None:
                        parameter.add_(gradient, alpha=-rate)
        return model.update_to(self._tensors())

    def test(self, model: Model, batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[float, float]:
        """The accuracy and the mean loss."""
        self.load(model)
        count, right, loss = 0, 0, 0.0
        with torch.no_grad():
            for inputs, labels in batches:
                scores = self._scores(inputs, labels).cpu()
                count += len(labels)
                right += int((scores.argmax(1) == labels).sum())
                loss += float(self._loss(scores, labels)) * len(labels)
        return right / max(count, 1), loss / max(count, 1)

    def _loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(scores, labels.to(scores.device))

    def _scores(self, inputs: Tensor, labels: Tensor) -> Tensor:
        try:
            scores = self._module(inputs.to(self._device))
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
            if tensor.dtype == torch.bfloat16 or tensor.is_complex():
                raise InputError(
                    f"the model's {name} is {tensor.dtype}: use float16, float32 or float64"
                )
            tensors[name] = tensor.cpu().numpy()
        return tensors


def _batches(count: int, batch: int, epochs: int) -> Iterator[Tensor]:
    for _ in range(epochs if count else 0):
        order = torch.randperm(count)
        # A lone last example joins the batch before it: BatchNorm cannot train on one.
        starts = range(0, max(count - 1, 1) if batch > 1 else count, batch)
        for start in starts:
            yield order[start : None if start == starts[-1] else start + batch]
