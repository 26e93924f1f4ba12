"""Chooses a model's objective from the settings and a trial batch. Whatever could be read in two
ways is refused, with the setting that decides it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_chain.config.recipe import REGRESSION_LOSSES, Loss, Recipe
from fl_chain.errors import InputError
from fl_chain.learning import evidence
from fl_chain.learning.batches import PAIRS, Batch, has_labels, tensors_in
from fl_chain.learning.calling import (
    Caller,
    find_loss,
    find_scores,
    named_loss,
    one_number,
    scores_in,
)
from fl_chain.learning.evidence import Survey
from fl_chain.learning.objective import Objective, is_torchs, kind_of, option_of, usual_loss
from fl_chain.learning.reading import IGNORED, Reading, class_axes, misfit

# Gives each site's targets, in batches.
AllTargets = Callable[[], Iterable[Iterable[Tensor]]]

_PROBABILITY_LOSSES = (nn.BCELoss, functional.binary_cross_entropy)
# torch's losses, by the built-in one that reads outputs in the same way.
_ALIKE: dict[str, tuple[Any, ...]] = {
    "cross-entropy": (
        *(nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss),
        *(functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss),
    ),
    "binary-cross-entropy": (
        *(nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits),
        *_PROBABILITY_LOSSES,
    ),
    "mse": (
        *(nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss),
        *(functional.mse_loss, functional.l1_loss, functional.huber_loss),
        functional.smooth_l1_loss,
    ),
}


def choose_objective(
    recipe: Recipe, caller: Caller, module: nn.Module, trial: Batch, everyone: AllTargets
) -> Objective:
    """Tries `module` on the `trial` batch, and decides what the recipe leaves open. The targets of
    `everyone` are read only if their values matter."""
    (inputs, targets), loss = trial, recipe.loss
    own = None if callable(loss) else _own_loss(caller, module, trial, loss in ("auto", "model"))
    if own and loss in ("auto", "model"):
        if recipe.ignore_index not in (None, IGNORED):
            raise InputError("train.ignore_index cannot reach the model's own loss: set train.loss")
        argument, outputs = own
        value = one_number(find_loss(outputs), "the model")
        reading = _reading_by_loss(recipe, value, outputs, targets, everyone)
        if reading and reading.shift and repeats_inputs(trial, 1):
            raise InputError(
                "the labels are the next tokens, and the model's own loss shifts them again: let "
                "labels equal input_ids, or set train.loss=cross-entropy"
            )
        return Objective("model", reading, argument)
    if not has_labels(targets):
        raise InputError(
            f"the data has no targets, and the model returns no loss: give {PAIRS} (a language "
            "model's labels are its input_ids), or set train.step"
        )
    if own and repeats_inputs(trial, 0):
        found = _reading_by_loss(recipe, find_loss(own[1]), own[1], targets, everyone)
        if found and found.shift:
            raise InputError(
                f"train.loss={loss} would teach the model to copy its input, as only its own loss "
                "shifts the labels: leave train.loss out"
            )
    outputs = caller.call(module, inputs)
    if callable(loss):
        return _users(recipe, loss, outputs, caller.moved(targets), everyone)
    if loss == "model" or (loss == "auto" and named_loss(outputs) is not None):
        if find_loss(outputs) is None:
            raise InputError("train.loss=model needs a model that returns a `loss`")
        if loss == "auto":
            raise InputError(
                "the model returns a loss that does not depend on the targets: set train.loss to "
                "model to train by it alone, or to a function of the outputs and the targets"
            )
        return Objective("model", None)
    if not isinstance(targets, Tensor):
        raise InputError("each example has several targets: set train.loss to a function of them")
    reader = _Reader(recipe, loss, scores_in(outputs), targets, everyone)
    reading = reader.read()
    name = loss if loss in REGRESSION_LOSSES else usual_loss(reading)
    objective = Objective(name, reading, guessed=reader.guessed)
    objective.loss(outputs, targets)
    return objective


def _own_loss(
    caller: Caller, module: nn.Module, trial: Batch, wanted: bool
) -> tuple[str | None, Any] | None:
    """If the model works out a loss from the targets, or needs none, returns the argument by which
    it takes them, and its outputs."""
    inputs, targets = trial
    if not has_labels(targets):
        outputs = caller.call(module, inputs)
        found = find_loss(outputs)
        # Beside other outputs, a nameless number is as likely to be only a part of the loss.
        is_loss = found is not None and (found is outputs or named_loss(outputs) is not None)
        return (None, outputs) if is_loss else None
    if (argument := caller.label_argument(inputs)) is None:
        return None
    try:
        outputs = caller.call(module, inputs, {argument: targets})
    except InputError:
        if wanted and "labels" in caller.arguments:
            raise
        return None
    if (found := find_loss(outputs)) is None:
        return None
    with suppress(InputError), torch.no_grad():
        without = find_loss(caller.call(module, inputs))
        if without is not None and torch.equal(without, found):
            return None
    return argument, outputs


def repeats_inputs(trial: Batch, shift: int) -> bool:
    """Whether the targets are the input tokens that come `shift` places later, and only those."""
    inputs, targets = trial

    def repeats(tokens: Tensor, by: int) -> bool:
        wanted = targets[:, : targets.shape[1] - by]
        # A sequence's last target is no input token, so padding may follow in its place.
        counted = (wanted != IGNORED) & (targets[:, by:] != IGNORED)
        return bool((tokens[:, by:] == wanted)[counted].all())

    return (
        isinstance(targets, Tensor)
        and targets.ndim == 2
        and any(
            repeats(tokens, shift) and not repeats(tokens, 1 - shift)
            for tokens in tensors_in(inputs)
            if tokens.shape == targets.shape
        )
    )


def _users(
    recipe: Recipe, loss: Callable[..., Any], outputs: Any, targets: Tensor, everyone: AllTargets
) -> Objective:
    """The objective for a user's loss. Its reading serves the scores, and refuses nothing."""
    kind = kind_of(loss)
    alike = next((name for name, kinds in _ALIKE.items() if kind in kinds), None)
    if alike == "mse" and recipe.task == "classification":
        alike = None
    if is_torchs(loss) and alike and isinstance(targets, Tensor):
        ignored = option_of(loss, "ignore_index", recipe.ignore_index)
        given = "probabilities" if kind in _PROBABILITY_LOSSES else recipe.outputs
        recipe = replace(recipe, ignore_index=ignored, outputs=given)
        reader = _Reader(recipe, alike, scores_in(outputs), targets, everyone, strict=False)
        objective = Objective(loss, reader.read())
        _tried(objective, outputs, targets)
        return objective
    value = _tried(Objective(loss, None), outputs, targets)
    return Objective(loss, _reading_by_loss(recipe, value, outputs, targets, everyone))


def _tried(objective: Objective, outputs: Any, targets: Tensor) -> Tensor:
    try:
        return objective.loss(outputs, targets)
    except InputError:
        raise
    except Exception as error:
        shapes = [f"{t.dtype} of shape {tuple(t.shape)}" for t in tensors_in(targets)]
        raise InputError(
            f"train.loss fails on the model's {type(outputs).__name__} and targets of "
            f"{', '.join(shapes)}: {type(error).__name__}: {error}"
        ) from error


def _reading_by_loss(
    recipe: Recipe, loss: Tensor | None, outputs: Any, targets: Tensor, everyone: AllTargets
) -> Reading | None:
    """Reads outputs as a loss of unknown formula does. None if that is not clear."""
    scores = find_scores(outputs)
    if loss is None or scores is None or not isinstance(targets, Tensor) or not has_labels(targets):
        return None
    reader = _Reader(recipe, "auto", scores, targets, everyone)
    with suppress(InputError):
        if scores.numel() == targets.numel():
            squares = functional.mse_loss(*Reading("values").shaped(scores, targets))
            is_mse = recipe.task == "auto" and torch.isclose(squares, loss.to(squares), 1e-3)
            return replace(reader, loss="mse").read() if is_mse else reader.read()
        if taught := evidence.classes_taught(loss, scores, targets):
            ignored = taught.ignored if recipe.ignore_index is None else recipe.ignore_index
            gives = replace(reader, strict=False).gives_probabilities(taught.axis)
            return replace(taught, probabilities=gives, ignored=ignored)
        if recipe.task == "classification" and scores.ndim == 2:
            return replace(reader, strict=False).read()
    return None


@dataclass
class _Reader:
    """Reads `scores` for a built-in `loss`. Unless `strict`, the loss is one of torch's that is
    like it, and torch's conventions settle what is ambiguous."""

    recipe: Recipe
    loss: Loss
    scores: Tensor
    targets: Tensor
    everyone: AllTargets
    strict: bool = True
    guessed: bool = False

    def read(self) -> Reading:
        if self.scores.numel() == self.targets.numel():
            reading = self._one_for_each()
        elif self.loss == "binary-cross-entropy":
            raise InputError("train.loss=binary-cross-entropy needs one score for each target")
        elif self._is_regression:
            raise misfit(self.scores, self.targets)
        else:
            reading = self._classes(class_axes(self.scores, self.targets))
        if self.strict and self.recipe.outputs and reading.kind == "values":
            raise InputError("train.outputs is for a classifier, but this is a regression")
        return reading

    def gives_probabilities(self, axis: int | None) -> bool:
        """Whether the scores are probabilities: of classes along `axis`, or else of yes-or-nos."""
        scores, given = self.scores, self.recipe.outputs
        bounded = evidence.in_unit(scores)
        if given == "probabilities" and not bounded and self.strict:
            raise InputError("train.outputs=probabilities, but the model's are not from 0 to 1")
        if given:
            return given == "probabilities"
        last = evidence.last_activation(scores)
        is_distribution = axis is not None and evidence.adds_to_one(scores, axis)
        if bounded and (last == "softmax" and is_distribution if axis else last):
            return True
        looks_so = is_distribution or (bounded and evidence.follows_activation(scores))
        if self.strict and looks_so:
            raise InputError(
                "the model's outputs could be logits or probabilities"
                + (f", as it ends in a {last} but they do not add up to 1" if last else "")
                + ": set train.outputs to one of those"
            )
        return is_distribution

    @property
    def _is_regression(self) -> bool:
        return self.loss in REGRESSION_LOSSES or self.recipe.task == "regression"

    def _one_for_each(self) -> Reading:
        """Reads a model with as many outputs as targets."""
        loss, ignored, scores = self.loss, self.recipe.ignore_index, self.scores
        if self._is_regression:
            return Reading("values", ignored=ignored)
        is_open = loss == "auto" and self.recipe.task == "auto"
        is_single = scores[0].numel() == 1
        if loss == "binary-cross-entropy" or (is_single and not is_open):
            return self._yes_or_no()
        if not self.strict:
            return self._classes([self.recipe.class_axis or 1])
        survey = Survey.of(self.everyone(), scores, ignored)
        self.guessed = loss == "auto" or (scores.ndim > 2 and not self.recipe.class_axis)
        if is_open and not survey.yes_or_no:
            _check_regression(survey)
            return Reading("values", ignored=ignored)
        if survey.row_axes:
            if loss == "auto" and evidence.last_activation(scores) == "sigmoid":
                raise InputError(
                    "the targets are one-hot, but the model ends in a sigmoid, as for several "
                    "labels an example: set train.loss to cross-entropy or binary-cross-entropy"
                )
            return self._classes(sorted(survey.row_axes))
        if loss == "cross-entropy":
            raise InputError(
                "cross-entropy needs targets that add up to 1, and those that do not cannot choose "
                "the loss: set train.loss=binary-cross-entropy for several labels an example"
            )
        return self._yes_or_no()

    def _yes_or_no(self) -> Reading:
        gives = self.gives_probabilities(None)
        return Reading("yes-or-no", 2, gives, ignored=self.recipe.ignore_index)

    def _classes(self, axes: list[int]) -> Reading:
        """Reads a score for each class, along one of these `axes`."""
        scores, given, ignored = self.scores, self.recipe.class_axis, self.recipe.ignore_index
        if given and scores.ndim > 2:
            axes = [axis for axis in axes if axis == given]
        if not axes:
            raise misfit(scores, self.targets)
        if len(axes) > 1 and self.strict:
            raise InputError(
                f"the model's outputs have shape {tuple(scores.shape)}, so the classes could be "
                "on the second axis or the last: set train.class_axis to 1 or -1"
            )
        axis = 1 if scores.ndim == 2 else max(axes)
        gives, one_hot = self.gives_probabilities(axis), scores.numel() == self.targets.numel()
        ignored = IGNORED if ignored is None else ignored
        return Reading("classes", scores.shape[axis], gives, axis, one_hot, ignored)


def _check_regression(survey: Survey) -> None:
    """Refuses targets, other than 0 and 1 alone, that might be classes all the same."""
    if survey.row_axes:
        raise InputError(
            "each example's targets add up to 1, so they could be soft labels or a regression's "
            "values: set train.loss to cross-entropy or mse"
        )
    if survey.whole and 1 < len(survey.values) <= evidence.FEW_VALUES:
        found = "the targets are " + ", ".join(f"{value:g}" for value in sorted(survey.values))
    elif survey.has_yes_or_no_site:
        found = "one site's targets are all 0 or 1, but another's are not"
    else:
        return
    raise InputError(
        f"{found}, so they could be classes or a regression's values: set task=regression, or "
        "make the classes 0 and 1, with train.ignore_index for a target that marks none"
    )
