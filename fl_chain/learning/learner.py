"""Trains and tests a torch module on the weights of a committed model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor, nn

from fl_chain.config.recipe import Recipe
from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.learning import state
from fl_chain.learning.examples import Batch, Examples, Inputs, all_targets
from fl_chain.learning.objective import Objective, Scores
from fl_chain.learning.optimisers import Stepper
from fl_chain.learning.own_training import run_training
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model

_TRIAL_BATCH = 8

# Hooks into training; see `Learner.with_hooks`.
BatchHook = Callable[[Batch], Batch]
StepHook = Callable[[nn.Module, Sequence[Tensor | None]], Sequence[Tensor | None]]


def find_device(name: str) -> torch.device:
    """Resolves the setting `train.device`. "auto" is a GPU where there is one, else the CPU."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError(f"train.device is {name}, but torch finds no GPU: use cpu or auto")
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"train.device is {name}, but there are {torch.cuda.device_count()} GPUs")
    # The fastest convolutions add in any order, and a seed must give one model.
    torch.backends.cudnn.deterministic = True
    return device


class Learner:
    """Trains and tests models by a recipe. It reuses one torch module, so each call first loads the
    model that it is given."""

    def __init__(self, module: nn.Module, recipe: Recipe) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"the model must be a torch.nn.Module, not {type(module).__name__}")
        self.recipe, self._device = recipe, find_device(recipe.device)
        self._module = module.to(self._device)
        self.trainable = [p for p in module.parameters() if p.requires_grad]
        if not self.trainable:
            raise InputError("the model has no parameter to train")
        self._input_type = next(p.dtype for p in module.parameters() if p.is_floating_point())
        self.objective: Objective | None = None
        self._widen: BatchHook | None = None
        self._follow: StepHook | None = None

    def infer_objective(self, examples: Examples) -> Objective:
        """Tries the module on a few examples to infer the task and the loss, and keeps them in
        `objective`."""
        inputs, targets = _trial_batch(examples)
        outputs = self.outputs(self._module.eval(), inputs)
        known = all_targets(examples) if outputs.numel() == targets.numel() else targets
        objective = Objective.of(self.recipe.loss, self.recipe.task, outputs, known)
        objective.loss(outputs, targets)
        self.objective = objective
        return objective

    def snapshot(self, examples: Examples | None = None) -> Model:
        """Packs the module's present weights as a first model. A trial batch of `examples` shows
        which buffers training changes, unless the user has a training function of their own."""
        if examples is None or self.recipe.function:
            return state.snapshot(self._module)
        return state.snapshot(
            self._module, lambda: self.outputs(self._module.train(), _trial_batch(examples)[0])
        )

    def load(self, model: Model) -> nn.Module:
        """Loads a model into the module, and returns the module in evaluation mode."""
        try:
            state.load(self._module, model.tensors)
        except RuntimeError as error:
            difference = model.differs_from(state.tensors_of(self._module))
            raise UnusableUpdate(difference or str(error)) from error
        return self._module.eval()

    def train(self, model: Model, examples: Examples, number: int) -> Floats:
        """Trains `model` on `examples`, and returns the update. `number` counts the run's models
        from 1, and is the round for the schedule and for a user's training function."""
        if len(examples) == 0:
            raise UnusableUpdate("its data is empty")
        module, recipe = self.load(model).train(), self.recipe
        if recipe.function:
            with state.structure_kept(module):
                trained = run_training(recipe, module, examples.dataset, number, self._device)
                return model.update_to(state.tensors_of(trained))
        objective = self.objective or self.infer_objective(examples)
        stepper = Stepper(self.trainable, recipe, number)
        for indices in islice(_batches(len(examples), recipe), recipe.steps):
            batch = examples.batch(indices)
            inputs, targets = self._widen(batch) if self._widen else batch
            loss = objective.loss(self.outputs(module.train(), inputs), targets)
            stepper.step(gradients := torch.autograd.grad(loss, self.trainable, allow_unused=True))
            if self._follow:
                stepper.descend(self._follow(module, gradients))
        return model.update_to(state.tensors_of(module))

    @contextmanager
    def with_hooks(self, widen: BatchHook | None, follow: StepHook | None) -> Iterator[None]:
        """Hooks into the built-in training loop for the length of a `with` block.

        `widen` adds examples to each batch. `follow` gets the gradients of each step, and returns
        those of a second step to take after it.
        """
        self._widen, self._follow = widen, follow
        try:
            yield
        finally:
            self._widen = self._follow = None

    def as_update(self, model: Model, change: Tensor) -> Floats:
        """Converts a flat change of the trainable parameters, in their order, to an update of
        `model`."""
        self.load(model)
        with torch.no_grad():
            parts = torch.split(change, [parameter.numel() for parameter in self.trainable])
            for parameter, part in zip(self.trainable, parts, strict=True):
                parameter.add_(part.view(parameter.shape).to(parameter.dtype))
        return model.update_to(state.tensors_of(self._module))

    def test(self, model: Model, batches: Iterable[Batch]) -> Scores:
        """Scores a model on test batches. `infer_objective` must have been called first."""
        assert self.objective is not None
        module = self.load(model)
        with torch.no_grad():
            return self.objective.scores((self.outputs(module, x), y) for x, y in batches)

    def outputs(self, module: Callable[..., object], inputs: Inputs) -> Tensor:
        """Calls the module on `inputs`, and takes the tensor of scores from whatever it returns."""
        listed = [inputs] if isinstance(inputs, Tensor) else inputs
        named = listed if isinstance(listed, dict) else {}
        ordered = [] if isinstance(listed, dict) else listed
        try:
            outputs = module(
                *map(self._to_device, ordered), **{k: self._to_device(v) for k, v in named.items()}
            )
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            first, cause = [*ordered, *named.values()][0], str(error).partition("\n")[0]
            raise InputError(
                f"the model cannot take {first.dtype} inputs of shape {tuple(first.shape[1:])}: "
                + cause
            ) from error
        outputs = getattr(outputs, "logits", outputs)
        outputs = outputs[0] if isinstance(outputs, tuple | list) else outputs
        if not isinstance(outputs, Tensor):
            raise InputError(
                f"the model must return a tensor, not {type(outputs).__name__}; or set "
                "train.function to train it in your own way"
            )
        return outputs[None] if outputs.ndim == 0 else outputs

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._input_type if tensor.is_floating_point() else None)


def _trial_batch(examples: Examples) -> Batch:
    if len(examples) == 0:
        raise InputError("its data is empty")
    return examples.batch(torch.arange(_TRIAL_BATCH) % len(examples))


def _batches(count: int, recipe: Recipe) -> Iterator[Tensor]:
    """Yields the indices of each shuffled batch, for all the recipe's epochs."""
    batch = recipe.batch
    for _ in range(recipe.epochs):
        order = torch.randperm(count)
        # A lone last example joins the batch before it: BatchNorm cannot train on one.
        starts = range(0, max(count - 1, 1) if batch > 1 else count, batch)
        for start in starts:
            yield order[start : None if start == starts[-1] else start + batch]
