"""A site's side of validation: the rows that it keeps back, and its answer on each model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from fl_chain.config.settings import Settings
from fl_chain.config.stop import StopSettings
from fl_chain.errors import InputError, Refusal
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.examples import DatasetExamples, all_targets
from fl_chain.learning.randomness import seeded
from fl_chain.protocol.model import Model
from fl_chain.scores import Evaluation
from fl_chain.tallies.form import Answer
from fl_chain.tallies.validation import MAX_ROWS, answer, threshold_of

logger = logging.getLogger(__name__)

_BY_THRESHOLD = ("accuracy", "balanced_accuracy", "recall")

# Scores a model, given its count of commits and a threshold.
Evaluate = Callable[[Model, int, float | None], Evaluation]


@dataclass(frozen=True)
class Best:
    """The best model so far, by its count of commits. Only a site that never scored it fetches."""

    commits: int
    fetch: Callable[[], Model]


def held_back(
    examples: DatasetExamples, fraction: float, schema: Schema | None, seed: Sequence[int]
) -> tuple[Any, Any]:
    """Splits a site's dataset into what it trains on and what it validates on. Where a schema has
    classes, each gives the same fraction of its examples, so that a rare one is not missed."""
    rng, count = np.random.default_rng([7, *seed]), len(examples)
    order = rng.permutation(count)
    if schema and schema.classes and count:
        order = order[np.argsort(all_targets(examples).numpy()[order], kind="stable")]
    taken = np.floor(rng.random() + min(fraction, MAX_ROWS / (count + 1)) * np.arange(count + 1))
    is_held = np.zeros(count, np.bool_)
    is_held[order] = np.diff(taken) > 0 if count > 1 else False
    dataset, parts = examples.dataset, list[Any]()
    for rows in (torch.from_numpy(np.flatnonzero(mask)) for mask in (~is_held, is_held)):
        indices: Any = rows
        is_plain = type(dataset) is TensorDataset  # a user's own code may ask for its `tensors`
        parts.append(TensorDataset(*dataset[rows]) if is_plain else Subset(dataset, indices))
    return parts[0], parts[1]


class Validator:
    """Scores committed models on one site's own rows, and compares each with the best before it."""

    def __init__(self, evaluate: Evaluate, settings: Settings) -> None:
        self._evaluate, self._stop, self._seed = evaluate, settings.stop, settings.seed
        self._merits: dict[int, tuple[float, float]] = {}

    def answer_or_decline(
        self, model: Model, commits: int, best: Best | None, who: str
    ) -> Answer | None:
        """Declines if the site's own code fails, as one site's trouble must not stop the others."""
        try:
            return self.answer(model, commits, best)
        except Refusal:  # no edge gave the best model, and one may yet
            raise
        except Exception as error:
            logger.debug("scoring failed", exc_info=True)
            logger.warning("%s cannot score model %d: %s", who, commits, error)
            return None

    def answer(self, model: Model, commits: int, best: Best | None) -> Answer:
        evaluation = self.evaluation(model, commits)
        merits = {commits: self._merit(evaluation, model, commits)}
        if best and best.commits in self._merits:
            merits[best.commits] = self._merits[best.commits]
        elif best:
            earlier = best.fetch()
            scored = self.evaluation(earlier, best.commits)
            merits[best.commits] = self._merit(scored, earlier, best.commits)
        self._merits = merits
        own = score_in(evaluation, self._stop) if self._stop.own_score else None
        is_better = best is None or merits[commits] > merits[best.commits]
        return answer(evaluation, is_better, own)

    def evaluation(self, model: Model, commits: int, threshold: float | None = None) -> Evaluation:
        with seeded(self._seed):  # so that two models meet the same randomness
            return self._evaluate(model, commits, threshold)

    def _merit(self, evaluation: Evaluation, model: Model, commits: int) -> tuple[float, float]:
        """Greater for a better model. The loss settles a tie, and stands in for a score that these
        rows cannot give, such as the AUC of one class."""
        if self._stop.score in _BY_THRESHOLD and (threshold := threshold_of(evaluation)):
            evaluation = self.evaluation(model, commits, threshold)
        value, loss = score_in(evaluation, self._stop), evaluation.scores.loss
        sign = 1 if self._stop.maximises else -1
        return -inf if value is None else sign * value, -inf if loss is None else -loss


def score_in(evaluation: Evaluation, stop: StopSettings) -> float | None:
    """The score that the best model is chosen by, if these rows give it."""
    scores = evaluation.scores
    own = scores.metrics.get(stop.score)
    return own if own is not None or stop.own_score else getattr(scores, stop.score)


def check_metric(validators: Sequence[Validator], first: Model, stop: StopSettings) -> None:
    """Refuses a `stop.metric` that none of these sites can give."""
    known: set[str] = set()
    for validator in validators:
        evaluation = validator.evaluation(first, 0)
        if score_in(evaluation, stop) is not None:
            return
        fields = evaluation.scores.score_fields()
        known |= {name for name, v in (fields.pop("metrics") | fields).items() if v is not None}
    raise InputError(
        f"stop.metric is {stop.score}, but the rows that are kept back give "
        + (f"only {', '.join(sorted(known))}" if known else "no score")
    )
