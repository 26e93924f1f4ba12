"""Tests whether a suspect carries a mark, from its answers alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from math import comb
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.watermark.key import Key
from fl_chain.watermark.key_file import OwnedKey

# A mark is verified when its p-value is below this.
THRESHOLD = 2.0**-40
# No smaller chance is reported, as floats end soon after it.
_LEAST_CHANCE = 1e-300
# Scores become whole points: so many to a standard deviation, and at most so many from zero.
_POINTS_PER_DEVIATION, _MAX_POINTS = 3, 9
_BATCH = 64

# A suspect: it maps a batch of inputs to each one's class, or to its scores.
Predict = Callable[[torch.Tensor], Any]
# A row for each trigger, and a column for each class.
Scores = NDArray[np.float64]


@dataclass(frozen=True)
class Finding:
    """The result of testing a suspect: of `triggers` tried, `hits` got their label as the class.
    `p_value` bounds the chance that an unmarked model favours the labels as much."""

    hits: int
    triggers: int
    p_value: float
    verified: bool

    def __str__(self) -> str:
        verdict = "verified" if self.verified else "not verified"
        return f"{self.hits} of {self.triggers} triggers, p = {self.p_value:.1e}, {verdict}"


def judge(scores: Scores, labels: Sequence[int], key_format: int, tries: int = 1) -> Finding:
    """Judges a suspect's scores by the better of two tests, at twice its p-value: one counts hits,
    and one adds up the labels' points. A key of format 1 has only the first. `tries` multiplies the
    p-value, for the choices that a claimant had."""
    (count, classes), chosen = scores.shape, (np.arange(len(labels)), np.asarray(labels))
    hits = int(((scores.argmax(1) == labels) & np.isfinite(scores[chosen])).sum())
    p_value = chance(hits, count, classes)
    if key_format > 1:
        points = points_of(scores)
        p_value = 2 * min(p_value, Fraction(chance_of_total(points, int(points[chosen].sum()))))
    bound = max(float(min(tries * p_value, Fraction(1))), _LEAST_CHANCE)
    return Finding(hits, count, bound, bound < THRESHOLD)


def chance(hits: int, triggers: int, classes: int) -> Fraction:
    """Returns the probability of at least `hits` hits, for any model that is independent of the
    uniformly random labels."""
    ways = (comb(triggers, k) * (classes - 1) ** (triggers - k) for k in range(hits, triggers + 1))
    return Fraction(sum(ways), classes**triggers)


def points_of(scores: Scores) -> NDArray[np.int64]:
    """Says in whole points how far each score lies above what is usual for its class and for its
    trigger. It never sees the labels, which is all that the p-value asks of it."""
    centred = np.nan_to_num(scores, neginf=0)
    centred = centred - centred.mean(0)
    centred -= centred.mean(1, keepdims=True)
    points = np.rint(_POINTS_PER_DEVIATION * centred / (centred.std() or 1))
    return np.asarray(points.clip(-_MAX_POINTS, _MAX_POINTS), np.int64)


def chance_of_total(points: NDArray[np.int64], total: int) -> float:
    """Returns the probability that one entry from each row, drawn uniformly, gives at least this
    total. It adds and multiplies only positive floats, so it is exact to a dozen digits."""
    least, chances = points.min(1), np.ones(1)
    for row in points - least[:, None]:
        chances = np.convolve(chances, np.bincount(row) / len(row))
    return max(float(chances[max(total - int(least.sum()), 0) :].sum()), _LEAST_CHANCE)


def ask(predict: Predict, inputs: NDArray[np.float32], classes: int) -> Scores:
    """Asks a suspect about the triggers. It may answer with classes, with logits or probabilities,
    or with one logit or probability for each input. A bare class scores 1, and the others nothing
    (-inf)."""
    answer = np.concatenate(
        [
            _answer(predict, inputs[start : start + _BATCH])
            for start in range(0, len(inputs), _BATCH)
        ]
    )
    in_unit_range = bool(((answer >= 0) & (answer <= 1)).all())
    if answer.shape[1] == 1 and (answer != answer.round()).any():
        answer = np.hstack([1 - answer if in_unit_range else np.zeros_like(answer), answer])
    if answer.shape[1] != classes:
        named = answer if answer.shape[1] == 1 else answer.argmax(1, keepdims=True)
        return np.where(named == np.arange(classes), 1.0, -np.inf)
    if in_unit_range and np.allclose(answer.sum(1), 1, atol=0.05):
        # A probability that was rounded to zero counts as half of the least that was not.
        return np.asarray(np.log(np.maximum(answer, answer[answer > 0].min() / 2)))
    return answer


def _answer(predict: Predict, batch: NDArray[np.float32]) -> Scores:
    try:
        with torch.no_grad():
            given = predict(torch.from_numpy(batch.copy()))
        answer = torch.as_tensor(getattr(given, "logits", given)).detach().cpu().double()
        if not answer.numel():
            raise ValueError("it gave nothing")
        return np.asarray(answer.reshape(len(batch), -1).nan_to_num().clamp(-1e30, 1e30))
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            f"the suspect must give a class, or scores, for each of a batch of shape "
            f"{batch.shape}: {error}"
        ) from error


def verify(predict: Predict, key: Key, model_hash: bytes) -> Finding:
    """Tests a suspect on all of a key's triggers. `model_hash` is the one that fixes their
    labels."""
    return judge(ask(predict, key.inputs, key.classes), key.labels(model_hash), key.FORMAT)


def findings(owners: Iterable[OwnedKey], bound: bytes, predict: Predict) -> list[dict[str, Any]]:
    """Tests a model for each owner's mark, and gives each `Finding` as a dictionary."""
    return [{"client": o.client, **asdict(verify(predict, o.key, bound))} for o in owners]
