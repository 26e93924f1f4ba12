"""Trains and tests a torch module on the weights of a committed model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from fl_chain.config.recipe import Recipe
from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.learning import state
from fl_chain.learning.as_built import AsBuilt, Flags, lazy_layers, shaping
from fl_chain.learning.batches import Batch, Inputs, Padding, Ragged, tensors_in
from fl_chain.learning.calling import Caller, named_loss, one_number, scores_in
from fl_chain.learning.choosing import choose_objective
from fl_chain.learning.examples import (
    READING_BATCH,
    DatasetExamples,
    Examples,
    in_order,
    read_all,
    targets_of,
)
from fl_chain.learning.frozen_base import FrozenBase
from fl_chain.learning.modes import left_in_eval
from fl_chain.learning.objective import Objective
from fl_chain.learning.optimisers import Gradients, Stepper
from fl_chain.learning.own_training import run_training
from fl_chain.learning.reading import IGNORED
from fl_chain.learning.scores import Scorer
from fl_chain.learning.whole_loss import WholeLoss
from fl_chain.protocol.base import WholeModel
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model, thawed
from fl_chain.scores import Evaluation, Scores, own_scores

_TRIAL_BATCH = 8

# Hooks into training; see `Learner.with_hooks`.
BatchHook = Callable[[Batch], Batch]
StepHook = Callable[[nn.Module, Gradients], Gradients]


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
        self.module = module.to(self._device)
        self.trainable = [p for p in module.parameters() if p.requires_grad]
        if not self.trainable:
            raise InputError("the model has no parameter to train")
        self.caller, self.in_eval = Caller(module, self._device), left_in_eval(module)
        self.padding = _padding(module, self.caller, recipe)
        self.base, self._flags = FrozenBase(self.module), Flags()
        self.objective: Objective | None = None
        self._widen: BatchHook | None = None
        self._follow: StepHook | None = None

    def examples(self, dataset: Any, owner: str) -> DatasetExamples:
        """Wraps a dataset so that its examples are collated as the recipe and the module need."""
        return DatasetExamples(dataset, owner, self.recipe.collate, self.padding)

    def trial(self, examples: Examples) -> Any:
        """Returns a few examples as a batch for `batch_loss`."""
        return self._few(self._reader(examples), len(examples))

    def shape_lazy_layers(self, examples: Examples, built: AsBuilt) -> None:
        """Calls the module once, if it has layers that take their shapes from their first input."""
        if lazy_layers(self.module):
            with shaping(self.module.eval(), built):
                self._call_once(self.trial(examples))

    def skip_starts_from_data(self, examples: Examples, built: AsBuilt) -> list[str]:
        """Keeps layers such as ActNorm from setting their parameters by a first batch, now and in
        every model that is loaded. Names the tensors that such layers set from `examples`."""

        def run() -> None:
            self._in_training_mode()
            with torch.enable_grad(), suppress(InputError):
                self._call_once(self.trial(examples))

        return self._flags.find(self.module, built, run)

    def infer_objective(self, examples: Examples, everyone: Sequence[Examples] = ()) -> Objective:
        """Tries the module on a few examples to choose the loss and read its outputs, and keeps
        that in `objective`. Where the targets' values matter, those of `everyone` decide."""
        batch = self._few(examples.batch, len(examples))
        with self._isolated(), torch.enable_grad():
            self.objective = choose_objective(
                self.recipe,
                self.caller,
                self.module.eval(),
                batch,
                lambda: map(_readable_targets, everyone or [examples]),
            )
        return self.objective

    def adopt_objective(self, model: Model, may_guess: bool) -> None:
        """Replaces a loss that one site's targets chose by the federation's, from its model's file.
        If that has none, a guess that another site could make otherwise is refused, unless this
        site `may_guess`."""
        own = self.objective
        if own is None or not own.guessed:
            return
        if shared := Objective.from_record(model.layout.objective):
            self.objective = replace(shared, guessed=True)
        elif own.classes and not (may_guess or self.recipe.function or self.recipe.step):
            raise InputError(
                f"this site's targets suggest {own.function}, but another's may not, and the first "
                "model does not say: have the owner set train.loss"
            )

    def try_step(self, examples: Examples) -> None:
        """Raises `InputError` unless the recipe's `step` gives a loss for a few of `examples`."""
        with self._isolated():
            self.module.eval()
            self.batch_loss(self.trial(examples))

    def snapshot(self, examples: Examples | None = None) -> state.Snapshot:
        """Takes the module's present weights. A trial batch of `examples` shows which buffers
        training changes."""
        if examples is None:
            return state.snapshot(self.module)

        def rehearse() -> None:
            self.module.train()
            self.batch_loss(self.trial(examples))

        with self._isolated():
            return state.snapshot(self.module, rehearse)

    def load(self, model: Model) -> nn.Module:
        """Loads a model into the module, and returns the module in evaluation mode. Of a model that
        pins a base, only what trains is copied."""
        try:
            if model.is_partial:
                self._load_over_base(model)
            else:
                state.load(self.module, model.tensors)
        except RuntimeError as error:
            difference = model.differs_from(state.tensors_of(self.module))
            raise UnusableUpdate(difference or str(error)) from error
        self._flags.raise_all()  # an owner without data could not find them
        return self.module.eval()

    def whole(self, model: Model) -> WholeModel:
        """Returns a committed model with its base, which stays the module's own memory."""
        if model.is_partial:
            self.load(model)
        return self.base.joined(model)

    def update_in(self, module: nn.Module, model: Model) -> Floats:
        """Returns the update from the loaded `model` to a trained module's present weights."""
        live = module.state_dict()
        if not model.is_partial:
            return model.update_to(state.arrays_of(live))
        if difference := model.differs_from(live):
            raise UnusableUpdate(difference)
        if name := self.base.changed_in(live, model.layout):
            raise thawed(name)
        return model.update_to(state.arrays_of({name: live[name] for name in model.tensors}))

    @contextmanager
    def training(self) -> Iterator[nn.Module]:
        """Yields the module in training mode. Afterwards only its weights are changed, so nothing
        passes from one client to the next."""
        with self._isolated(), torch.enable_grad():
            yield self._in_training_mode()

    def train(self, model: Model, examples: Examples, number: int) -> Floats:
        """Trains `model` on `examples`, and returns the update. `number` counts the run's models
        from 1, and is the round for the schedule and for a user's training function."""
        if len(examples) == 0:
            raise UnusableUpdate("its data is empty")
        recipe = self.recipe
        self.load(model)
        if not (self.objective or recipe.function or recipe.step):
            self.infer_objective(examples)
        with self.training() as module:
            if recipe.function:
                module = run_training(recipe, module, examples.dataset, number, self._device)
                return self.update_in(module, model)
            stepper, read = Stepper(self.trainable, recipe, number), self._reader(examples)
            for indices in islice(_batches(len(examples), recipe), recipe.steps):
                batch = self._widen(read(indices)) if self._widen else read(indices)
                stepper.step(gradients := self.gradients(self.batch_loss(batch)))
                if self._follow:
                    stepper.descend(self._follow(module, gradients))
                    self._in_training_mode()
            return self.update_in(module, model)

    def batch_loss(self, batch: Any) -> Tensor:
        """Returns the module's loss on a batch: by the recipe's `step`, or else the objective."""
        if self.recipe.step is None:
            assert self.objective is not None
            outputs = self.forward(self.module, batch)
            return self.objective.loss(outputs, self.caller.moved(batch[1]))
        try:
            given = self.recipe.step(self.module, self.caller.moved(batch))
        except Exception as error:
            raise InputError(f"train.step raised {type(error).__name__}: {error}") from error
        return one_number(given if (loss := named_loss(given)) is None else loss, "train.step")

    def gradients(self, loss: Tensor) -> list[Tensor | None]:
        """Returns the gradient of each trainable parameter, or None for one that the loss misses.
        It takes `backward()` to reach into re-entrant checkpoints."""
        if not loss.requires_grad:
            raise InputError("the loss does not depend on any parameter that trains")
        try:
            loss.backward()  # type: ignore[no-untyped-call]
            return [parameter.grad for parameter in self.trainable]
        finally:
            for parameter in self.trainable:
                parameter.grad = None

    def dense_gradients(self, loss: Tensor) -> list[Tensor]:
        """As `gradients`, but none is sparse or missing."""
        pairs = zip(self.trainable, self.gradients(loss), strict=True)
        return [torch.zeros_like(p) if found is None else found.to_dense() for p, found in pairs]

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
        return self.update_in(self.module, model)

    def score(self, model: Model, examples: Examples, threshold: float | None = None) -> Scores:
        """Scores a model on a test set; see `evaluate`."""
        return self.evaluate(model, examples, threshold).scores

    def evaluate(
        self, model: Model, examples: Examples, threshold: float | None = None
    ) -> Evaluation:
        """Scores a model as it is trained. Of two classes it predicts class 1 where that has a
        probability above `threshold`, by default 0.5. The recipe's own `evaluate` replaces all
        this, and gives scores alone."""
        recipe = self.recipe
        if recipe.evaluate:
            module = self.load(model)
            with self._isolated(), torch.no_grad():
                given = recipe.evaluate(module, examples.dataset)
                return Evaluation(own_scores(given, "train.evaluate"), len(examples))
        evaluation = Evaluation(Scores(), 0)
        if objective := self.objective:
            # A batch of sequences, with a score for each word at each place, can fill the memory.
            is_large = objective.function == "model" or recipe.collate or self.padding
            batches = read_all(examples, recipe.batch if is_large else READING_BATCH)
            evaluation = self._evaluate(model, batches, threshold)
        if not recipe.step:
            return evaluation
        self.load(model)
        whole = WholeLoss()
        with self._isolated():  # with gradients, as a step may need them for its loss
            for batch, count in in_order(self._reader(examples), len(examples), recipe.batch):
                whole.add(self.batch_loss(batch), count)
        return evaluation.with_loss(whole.value(), len(examples))

    def test(self, model: Model, batches: Iterable[Batch]) -> Scores:
        """Scores a model on batches of inputs and targets, by the objective."""
        return self._evaluate(model, batches, None).scores

    def _evaluate(
        self, model: Model, batches: Iterable[Batch], threshold: float | None
    ) -> Evaluation:
        if (objective := self.objective) is None:
            raise InputError(
                "this needs a model whose outputs can be scored against targets: with train.step, "
                "set task"
            )
        module, scorer = self.load(model), Scorer(objective.reading, threshold)
        whole, total = WholeLoss(objective), 0
        with self._isolated(), torch.no_grad():
            for batch in batches:
                outputs, targets = self.forward(module, batch), self.caller.moved(batch[1])
                loss = objective.loss(outputs, targets)
                if objective.reading:
                    count = scorer.add(scores_in(outputs), targets)
                else:
                    count = len(tensors_in(targets)[0])
                whole.add(loss, count, outputs, targets)
                total += count
            return scorer.evaluation().with_loss(whole.value(), total)

    def forward(self, module: Callable[..., Any], batch: Batch) -> Any:
        """Returns all that the module gives for a batch. It gets the targets too, if it works out
        its own loss from them."""
        argument = self.objective.label_argument if self.objective else None
        return self.caller.call(module, batch[0], {argument: batch[1]} if argument else None)

    def outputs(self, module: Callable[..., Any], inputs: Inputs) -> Tensor:
        """Calls the module on `inputs`, and takes the tensor of scores from whatever it returns."""
        return scores_in(self.caller.call(module, inputs))

    def logits(self, module: Callable[..., Any], inputs: Inputs) -> Tensor:
        """Returns a classifier's scores as logits, also if it gives probabilities."""
        scores, reading = self.outputs(module, inputs), self.objective and self.objective.reading
        return reading.logits(scores) if reading else scores

    def _load_over_base(self, model: Model) -> None:
        module, own, ties = self.module, model.tensors, model.layout.ties
        if difference := model.differs_from(module.state_dict()):
            raise UnusableUpdate(difference)
        self.base.hold(model)
        tied = {name: own[first] for name, first in ties.items() if first in own}
        state.load(module, {**own, **tied}, strict=False)
        if name := self.base.changed_in(module.state_dict(), model.layout):
            raise UnusableUpdate(f"its model ties {name} to a tensor that the federation trains")

    def _call_once(self, batch: Any) -> None:
        """Runs the module on a batch, for which it needs no objective."""
        if self.recipe.step:
            self.batch_loss(batch)
            return
        module, (inputs, targets) = self.module, batch
        try:
            self.caller.call(module, inputs)
        except InputError:
            if (argument := self.caller.label_argument(inputs)) is None:
                raise
            self.caller.call(module, inputs, {argument: targets})

    def _reader(self, examples: Examples) -> Callable[[Tensor], Any]:
        """The function that gives batches for `batch_loss`. A step gets them just as collated."""
        if self.recipe.step and isinstance(examples, DatasetExamples):
            return examples.collated
        return examples.batch

    def _few(self, read: Callable[[Tensor], Any], count: int) -> Any:
        if count == 0:
            raise InputError("its data is empty")
        try:
            return read(torch.arange(min(max(self.recipe.batch, 2), _TRIAL_BATCH)) % count)
        except Ragged:
            if self.recipe.batch > 1 and not self.recipe.function:
                raise
            return read(torch.arange(1))

    def _in_training_mode(self) -> nn.Module:
        self.module.train()
        for layer in self.in_eval.values():
            layer.training = False
        return self.module

    def _isolated(self) -> ExitStack:
        """Undoes what a `with` block leaves on the module, or on a loss that is one."""
        stack = ExitStack()
        for part in (self.module, self.recipe.loss):
            if isinstance(part, nn.Module):
                stack.enter_context(state.structure_kept(part))
        return stack


def _padding(module: nn.Module, caller: Caller, recipe: Recipe) -> Padding | None:
    """How to pad tokenised examples. Only a model that takes a mask is sure to ignore padding."""
    if "attention_mask" not in caller.arguments:
        return None
    token = getattr(getattr(module, "config", None), "pad_token_id", None)
    return Padding(token or 0, IGNORED if recipe.ignore_index is None else recipe.ignore_index)


def _readable_targets(examples: Examples) -> Iterator[Tensor]:
    """A site whose data cannot be read has no say. It is told so in each round."""
    with suppress(InputError):
        yield from (t for t in targets_of(examples) if isinstance(t, Tensor) and t.numel())


def _batches(count: int, recipe: Recipe) -> Iterator[Tensor]:
    """Yields the indices of each shuffled batch, for all the recipe's epochs."""
    batch = recipe.batch
    for _ in range(recipe.epochs):
        order = torch.randperm(count)
        # A lone last example joins the batch before it: BatchNorm cannot train on one.
        starts = range(0, max(count - 1, 1) if batch > 1 else count, batch)
        for start in starts:
            yield order[start : None if start == starts[-1] else start + batch]
