"""A model's scores: their names, and how they are shown. It needs no torch."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_chain.errors import InputError

logger = logging.getLogger(__name__)

# The scores that have a field of their own, and how each is shown.
_RARE_FORMS = {
    "balanced_accuracy": "balanced accuracy {:.2%}",
    "average_precision": "average precision {:.4f}",
    "recall": "recall {:.2%}",
}
_USUAL_FORMS = {
    "accuracy": "accuracy {:.2%}",
    "auc": "AUC {:.4f}",
    "r2": "R2 {:.4f}",
    "loss": "loss {:.4f}",
    "perplexity": "perplexity {:.2f}",
}
_FORMS = _RARE_FORMS | _USUAL_FORMS
# How far rounding may carry a mean of accuracies past its end.
_SLACK = 1 + 1e-6


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A model's results on some data; a figure that does not apply is None. `metrics` has the
    user's own scores under any other names. The records of a round and of a run extend this.

    `balanced_accuracy`, `average_precision` and `recall` are set only where a class is so rare that
    plain accuracy would mislead; see `curves.is_rare`.
    """

    accuracy: float | None = None
    auc: float | None = None
    r2: float | None = None
    loss: float | None = None
    perplexity: float | None = None
    balanced_accuracy: float | None = None
    average_precision: float | None = None
    recall: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)

    def score_fields(self) -> dict[str, Any]:
        """Gives the fields of `Scores` alone, by name. Those for a rare class lead, if set."""
        leading = [name for name in _RARE_FORMS if getattr(self, name) is not None]
        return {name: getattr(self, name) for name in (*leading, *_USUAL_FORMS, *_FORMS, "metrics")}

    def figures(self) -> list[tuple[str, str, float | None]]:
        """Each score's name, format and value, in the order in which they are shown."""
        usual = [(*f.rpartition(" ")[::2], getattr(self, name)) for name, f in _FORMS.items()]
        return usual + [(name, "{:.4g}", value) for name, value in self.metrics.items()]

    def shown(self) -> list[str]:
        """Formats each figure that is known, for display."""
        return [f"{name} {form.format(v)}" for name, form, v in self.figures() if v is not None]


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on some examples, with what it takes to pool them with another site's.

    The loss is a mean over `count` examples or, where each has several, their targets. With one
    class for each example there are `log_odds`, rows × classes, and `labels`; with one value for
    each, `outputs` and `targets`. Examples whose target is ignored have no row.
    """

    scores: Scores
    count: int
    log_odds: NDArray[np.floating[Any]] | None = None
    labels: NDArray[np.int64] | None = None
    outputs: NDArray[np.floating[Any]] | None = None
    targets: NDArray[np.floating[Any]] | None = None

    def with_loss(self, loss: float | None, count: int) -> "Evaluation":
        return replace(self, scores=replace(self.scores, loss=loss), count=count)


def own_scores(given: object, source: str) -> Scores:
    """Reads a user's dictionary of scores. `source` names their code in errors. Their `recall` and
    the like stay among the metrics, as they may be another class's than the rare one's."""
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
    known = {name: figures.pop(name) for name in _USUAL_FORMS if name in figures}
    return Scores(**known, metrics=figures)


def finite(value: float) -> float | None:
    return value if isfinite(value) else None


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
