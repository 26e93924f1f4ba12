"""The ROC and precision-recall curves of one class against the rest, with numpy alone.

`positives` and `negatives` count the examples of the class and of the rest at each level of score,
from the lowest up. A level may be one exact score or a histogram's bin, and may be empty. Each
function gives None unless there are both positives and negatives.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A class is rare below this fraction of an even part of the examples.
_RARE_BELOW = 0.4


def by_level(
    scores: NDArray[Any], is_positive: NDArray[np.bool_]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Counts the positives and the negatives at each distinct score."""
    levels, totals = np.unique(scores, return_counts=True)
    own = np.searchsorted(levels, np.sort(scores[is_positive]))
    positives = np.bincount(own, minlength=len(levels))
    return positives, totals - positives


def auc(positives: ArrayLike, negatives: ArrayLike) -> float | None:
    """The area under the ROC curve: the chance that a positive scores above a negative. A tie
    counts half."""
    if (counts := _both(positives, negatives)) is None:
        return None
    own, others = counts
    return float((own * (others.cumsum() - others / 2)).sum() / (own.sum() * others.sum()))


def average_precision(positives: ArrayLike, negatives: ArrayLike) -> float | None:
    """The mean, over the positives, of the precision of a cut just below each one's level."""
    if (counts := _both(positives, negatives)) is None:
        return None
    own, others = counts[:, ::-1]
    found, called, occupied = own.cumsum(), (own + others).cumsum(), own > 0
    return float(np.average(found[occupied] / called[occupied], weights=own[occupied]))


def best_cut(positives: ArrayLike, negatives: ArrayLike) -> int | None:
    """The first level to call positive for the greatest balanced accuracy, from 0 (all of them) to
    the count of levels (none). Among equally good cuts it is the middle one, or the lower of two.
    """
    if (counts := _both(positives, negatives)) is None:
        return None
    missed, cleared = np.pad(counts, ((0, 0), (1, 0))).cumsum(1)
    # Products of whole numbers, and no quotients, so that equal cuts compare as equal.
    gains = cleared * missed[-1] - missed * cleared[-1]
    best = np.flatnonzero(gains == gains.max())
    return int(best[(len(best) - 1) // 2])


def is_rare(class_counts: ArrayLike) -> bool:
    """Whether a class is so rare that a model which never predicts it still has a good accuracy.

    That is so below 40% of an even part of the examples: 20% of them for one of two classes, and 4%
    for one of ten. Classes with no example are left out.
    """
    counts = np.asarray(class_counts, np.float64)
    present = counts[counts > 0]
    return len(present) > 1 and bool(present.min() / present.mean() < _RARE_BELOW)


def _both(positives: ArrayLike, negatives: ArrayLike) -> NDArray[np.float64] | None:
    counts = np.array([positives, negatives], np.float64)
    return counts if counts.sum(1).all() else None
