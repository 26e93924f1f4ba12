"""Scores a model on test data."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import exp, isfinite
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fl_chain.errors import InputError
from fl_chain.learning.reading import Reading

logger = logging.getLogger(__name__)

# The scores that have a field of their own, and how each is shown.
_FORMS = {
    "accuracy": "accuracy {:.2%}",
    "auc": "AUC {:.4f}",
    "r2": "R2 {:.4f}",
    "loss": "loss {:.4f}",
    "perplexity": "perplexity {:.2f}",
}
SCORE_NAMES = (*_FORMS, "metrics")
_LARGEST_EXPONENT = 700
# How far rounding may carry a mean of accuracies past its end.
_SLACK = 1 + 1e-6


@dataclass(frozen=True)
class Scores:
    """A model's results on test data; a figure that does not apply is None. `metrics` has the
    user's own scores under any other names."""

    accuracy: float | None = None
    auc: float | None = None
    r2: float | None = None
    loss: float | None = None
    perplexity: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)

    @classmethod
    def of(cls, given: object, source: str) -> "Scores":
        """Reads a user's dictionary of scores. `source` names their code in errors."""
        if not isinstance(given, Mapping):
            raise InputError(f"{source} must give a dictionary, not {type(given).__name__}")
        figures: dict[str, Any] = {}
        for name, value in given.items():
            try:
                figures[str(name)] = None if value is None else finite(float(value))
            except (TypeError, ValueError, RuntimeError):
                raise InputError(
                    f"{source} must give one number for each score, but {name} is {value!r:.60}"
                ) from None
        _make_accuracy_a_fraction(figures, source)
        known = {name: figures.pop(name) for name in _FORMS if name in figures}
        return cls(**known, metrics=figures)

    def shown(self) -> list[str]:
        """Formats each figure that is known, for display."""
        known = [
            f.format(v) for name, f in _FORMS.items() if (v := getattr(self, name)) is not None
        ]
        return known + [f"{name} {v:.4g}" for name, v in self.metrics.items() if v is not None]


class Tally:
    """Adds up a test set's scores but the loss, batch by batch. Without a `reading` it has none."""

    def __init__(self, reading: Reading | None) -> None:
        self._reading = reading
        self._surprise = 0.0
        self._right = self._counted = 0
        self._is_text = False
        # The outputs and the targets, a row for each example, where a score needs them all.
        self._outputs: list[Tensor] = []
        self._targets: list[Tensor] = []

    def add(self, outputs: Tensor, targets: Tensor) -> int:
        """Scores a batch's outputs against its targets, and returns how many of those count."""
        assert self._reading is not None
        self._reading.check_shapes(outputs, targets)
        add = self._add_classes if self._reading.kind == "classes" else self._add_each
        return add(self._reading, *self._reading.shaped(outputs, targets))

    def scores(self) -> Scores:
        if (reading := self._reading) is None or not self._counted:
            return Scores()
        if reading.kind == "values":
            return Scores(r2=_r2(*self._rows(reading)))
        surprise, perplexity, auc = self._surprise / self._counted, None, None
        if self._is_text and surprise < _LARGEST_EXPONENT:
            perplexity = exp(surprise)
        if self._outputs:
            outputs, targets, counted = (part.numpy() for part in self._rows(reading))
            positive = targets == (np.arange(outputs.shape[1]) if reading.kind == "classes" else 1)
            auc = _mean_auc(outputs, positive, np.broadcast_to(counted, positive.shape))
        return Scores(self._right / self._counted, auc, perplexity=perplexity)

    def _add_classes(self, reading: Reading, outputs: Tensor, targets: Tensor) -> int:
        targets = targets.argmax(1) if targets.is_floating_point() else targets
        # A loss of the user's own may skip targets that are no class.
        counted = (targets >= 0) & (targets < outputs.shape[1]) & reading.counts(targets)
        rows, classes = reading.logits(outputs).movedim(1, -1)[counted], targets[counted]
        self._right += int((rows.argmax(1) == classes).sum())
        self._counted += len(classes)
        if outputs.ndim == 2:
            self._outputs.append(rows.log_softmax(1).cpu())
            self._targets.append(classes[:, None].cpu())
        elif outputs.ndim == 3 and (reading.axis == -1 or reading.shift):
            self._is_text = True
            self._surprise += float(functional.cross_entropy(rows, classes, reduction="sum"))
        return len(classes)

    def _add_each(self, reading: Reading, outputs: Tensor, targets: Tensor) -> int:
        outputs, targets = (part.reshape(len(part), -1).cpu() for part in (outputs, targets))
        self._outputs.append(outputs)
        self._targets.append(targets)
        counted = reading.counts(targets)
        if reading.kind == "yes-or-no":
            said = outputs > 0.5 * reading.probabilities
            self._right += int((said == (targets > 0.5))[counted].sum())
        self._counted += (count := int(counted.sum()))
        return count

    def _rows(self, reading: Reading) -> tuple[Tensor, Tensor, Tensor]:
        """Joins the kept outputs and targets, and tells which count. Rows that differ in length
        become one column."""
        is_ragged = len({part.shape[1] for part in self._outputs}) > 1
        outputs, targets = (
            torch.cat([part.reshape(-1, 1) for part in parts] if is_ragged else parts)
            for parts in (self._outputs, self._targets)
        )
        return outputs, targets, reading.counts(targets)


def _make_accuracy_a_fraction(figures: dict[str, Any], source: str) -> None:
    """Brings a user's accuracy to the scale of every table and chart, or else renames it."""
    accuracy = figures.get("accuracy")
    if accuracy is None or 0 <= accuracy <= _SLACK:
        return
    if 0 < accuracy <= 100 * _SLACK:
        figures["accuracy"] = accuracy / 100
        done = "is read as per cent, which one of 1 or less would not be"
    else:
        figures["own_accuracy"] = figures.pop("accuracy")
        done = "is kept as the metric own_accuracy"
    logger.warning(
        "the accuracy of %g from %s %s: give a fraction from 0 to 1", accuracy, source, done
    )


def _r2(outputs: Tensor, targets: Tensor, counted: Tensor) -> float | None:
    mean = targets.where(counted, 0).sum(0) / counted.sum(0)
    residual, total = (((v - targets)[counted]).square().sum() for v in (outputs, mean))
    return finite(float(1 - residual / total))


def _mean_auc(
    scores: NDArray[np.floating], positive: NDArray[np.bool_], counted: NDArray[np.bool_]
) -> float | None:
    """Averages each class's one-against-the-rest AUC, over the classes that have both positive and
    negative examples. A tie counts half."""
    areas = []
    for column, is_positive, counts in zip(scores.T, positive.T, counted.T, strict=True):
        others, own = np.sort(column[counts & ~is_positive]), column[counts & is_positive]
        if len(others) and len(own):
            beaten = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
            areas.append(beaten.mean() / (2 * len(others)))
    return float(np.mean(areas)) if areas else None


def finite(value: float) -> float | None:
    return value if isfinite(value) else None
