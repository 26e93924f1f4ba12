"""Chooses the task and the loss that a model is trained for, and scores the model on test data."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from math import isfinite

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fl_chain.config.recipe import REGRESSION_LOSSES, Loss
from fl_chain.errors import InputError


@dataclass(frozen=True)
class Scores:
    """A model's results on test data. Classifiers have `accuracy` and `auc`, and regressions `r2`;
    a figure that does not apply is None."""

    accuracy: float | None = None
    auc: float | None = None
    r2: float | None = None
    loss: float | None = None

    def shown(self) -> list[str]:
        """Formats each figure that is known, for display."""
        forms = ("accuracy {:.2%}", "AUC {:.4f}", "R2 {:.4f}", "loss {:.4f}")
        return [f.format(v) for f, v in zip(forms, astuple(self), strict=True) if v is not None]


@dataclass(frozen=True)
class Objective:
    """A model's task and its loss `function`.

    `classes` is None for a regression. A `binary` model gives one score for each yes-or-no answer:
    a logit if `threshold` is 0, or a probability if it is ½. The loss is `guessed` if the targets'
    values chose it, and not the settings and the shapes alone.
    """

    classes: int | None
    binary: bool
    threshold: float
    function: Callable[[Tensor, Tensor], Tensor]
    guessed: bool = False

    @classmethod
    def of(cls, loss: Loss, task: str, outputs: Tensor, targets: Tensor) -> "Objective":
        """Infers whatever the settings `loss` and `task` leave on "auto", from one batch's outputs
        and the client's targets."""
        one_per_target = outputs[0].numel() == targets[0].numel()
        guessed = one_per_target and loss == task == "auto"
        if task == "auto":
            regression = _is_regression(loss, one_per_target, targets)
        else:
            regression = task == "regression"
        if regression:
            chosen = _NAMED[loss] if isinstance(loss, str) and loss in REGRESSION_LOSSES else loss
            return cls(
                None, False, 0, functional.mse_loss if isinstance(chosen, str) else chosen, guessed
            )

        # One-hot rows name one class of several; other rows of 0 and 1 are several yes-or-nos.
        one_hot = outputs[0].numel() > 1 and one_per_target and bool((targets.sum(1) == 1).all())
        binary = one_per_target and (not one_hot or _is_binary(loss))
        if loss == "binary-cross-entropy" and not binary:
            raise InputError("train.loss=binary-cross-entropy needs one score for each target")
        ends_in_sigmoid = _last_operation(outputs).startswith("Sigmoid")
        probabilities = binary and (ends_in_sigmoid or _takes_probabilities(loss))
        function: Callable[[Tensor, Tensor], Tensor]
        if not isinstance(loss, str):
            function = loss
        elif not binary:
            function = functional.cross_entropy
        elif probabilities:
            function = functional.binary_cross_entropy
        else:
            function = functional.binary_cross_entropy_with_logits
        classes = 2 if binary else _classes_second(outputs, targets).shape[1]
        if one_per_target and outputs[0].numel() > 1:
            guessed = loss == "auto" or (loss == "cross-entropy" and binary)
        return cls(classes, binary, 0.5 * probabilities, function, guessed)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.function(*self._aligned(outputs, targets))

    def unchecked_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns the loss for targets that have passed `check_targets`. It does not branch on
        their values, so `torch.vmap` can take it."""
        return self.function(*self._shaped(outputs, targets))

    def scores(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Scores:
        """Scores a model from the outputs and targets of each batch of a test set."""
        count, loss, guesses, truths, ranked = 0, 0.0, [], [], []
        for batch in batches:
            outputs, targets = self._aligned(*batch)
            count += len(targets)
            loss += float(self.function(outputs, targets)) * len(targets)
            outputs, targets = outputs.cpu(), targets.cpu()
            if self.classes is None:
                guesses.append(outputs)
            elif self.binary:
                guesses.append(outputs > self.threshold)
                ranked.append(outputs.reshape(len(outputs), -1))
            else:
                targets = targets.argmax(1) if targets.is_floating_point() else targets
                guesses.append(outputs.argmax(1))
                ranked += [outputs.log_softmax(1)] if outputs.ndim == 2 else []
            truths.append(targets)
        if count == 0:
            return Scores()
        guess, truth, mean_loss = torch.cat(guesses), torch.cat(truths), _finite(loss / count)
        if self.classes is None:
            residual, total = (guess - truth).square().sum(), (truth - truth.mean(0)).square().sum()
            return Scores(r2=_finite(float(1 - residual / total)), loss=mean_loss)
        counted = truth != _IGNORED
        accuracy = int((guess == truth)[counted].sum()) / max(int(counted.sum()), 1)
        if not ranked:
            return Scores(accuracy, loss=mean_loss)
        positive = truth == 1 if self.binary else truth[:, None] == torch.arange(self.classes)
        auc = _mean_auc(torch.cat(ranked).numpy(), positive.reshape(len(truth), -1).numpy())
        return Scores(accuracy, auc, loss=mean_loss)

    def check_targets(self, outputs: Tensor, targets: Tensor) -> None:
        """Raises `InputError` unless the targets fit the outputs' shape, and are valid classes."""
        if outputs.numel() == targets.numel():
            if self.binary and not bool(((targets >= 0) & (targets <= 1)).all()):
                raise InputError(
                    "the model gives one score for each target, so the classes must be 0 and 1: "
                    "give a score for each class, or set task=regression"
                )
            return
        if self.classes is None or self.binary or outputs.numel() != self.classes * targets.numel():
            raise InputError(
                f"the model's outputs have shape {tuple(outputs.shape)}, which does not fit "
                f"targets of shape {tuple(targets.shape)}"
            )
        if targets.is_floating_point() and not bool((targets == targets.round()).all()):
            raise InputError("a class must be a whole number; a regression needs one output each")
        classes = targets.long()
        low, high = map(int, classes.where(classes != _IGNORED, 0).aminmax())
        if low < 0 or high >= self.classes:
            raise InputError(
                f"the data has the class {low if low < 0 else high}, but the model scores only "
                f"classes 0 to {self.classes - 1}"
            )

    def _aligned(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        self.check_targets(outputs, targets)
        return self._shaped(outputs, targets)

    def _shaped(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Gives outputs and targets the shapes and types that the loss needs. It never broadcasts,
        as a column of outputs against a row of targets gives a wrong loss silently."""
        outputs = outputs.float() if outputs.element_size() < 4 else outputs
        targets = targets.to(outputs.device)
        if outputs.numel() == targets.numel():
            return outputs, targets.reshape(outputs.shape).to(outputs.dtype)
        outputs = _classes_second(outputs, targets)
        return outputs, targets.long().reshape(outputs.shape[:1] + outputs.shape[2:])


_IGNORED = -100  # the target that torch's losses skip, as for padding
_NAMED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
}


def _is_regression(loss: Loss, one_per_target: bool, targets: Tensor) -> bool:
    if isinstance(loss, str) and loss != "auto":
        return loss in REGRESSION_LOSSES
    if isinstance(loss, nn.MSELoss | nn.L1Loss | nn.HuberLoss) or loss in _NAMED.values():
        return True
    return (
        one_per_target
        and not _is_binary(loss)
        and not bool(((targets == 0) | (targets == 1)).all())
    )


def _takes_probabilities(loss: Loss) -> bool:
    return isinstance(loss, nn.BCELoss) or loss is functional.binary_cross_entropy


def _is_binary(loss: Loss) -> bool:
    named = loss in ("binary-cross-entropy", functional.binary_cross_entropy_with_logits)
    return named or isinstance(loss, nn.BCEWithLogitsLoss) or _takes_probabilities(loss)


def _last_operation(outputs: Tensor) -> str:
    """Names the last autograd operation behind `outputs` that did more than reshape."""
    node = outputs.grad_fn
    while node and node.name().startswith(("Squeeze", "View", "Reshape", "Select")):
        node = node.next_functions[0][0]
    return node.name() if node else ""


def _classes_second(outputs: Tensor, targets: Tensor) -> Tensor:
    """Moves the axis of the classes to second place, where torch's losses want it. A sequence model
    has it last."""
    classes_last = outputs.ndim > 2 and outputs.shape[:-1] == targets.shape
    return outputs.movedim(-1, 1) if classes_last else outputs


def _mean_auc(scores: NDArray[np.floating], positive: NDArray[np.bool_]) -> float | None:
    """Averages each class's one-against-the-rest AUC, over the classes that have both positive and
    negative examples. A tie counts half."""
    areas = []
    for column, is_positive in zip(scores.T, positive.T, strict=True):
        others, own = np.sort(column[~is_positive]), column[is_positive]
        if len(others) and len(own):
            beaten = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
            areas.append(beaten.mean() / (2 * len(others)))
    return float(np.mean(areas)) if areas else None


def _finite(value: float) -> float | None:
    return value if isfinite(value) else None
