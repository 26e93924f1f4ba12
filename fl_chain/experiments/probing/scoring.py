"""Scores an attack's guesses, and sums the scores up as a figure with its sampling error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_chain.learning.data.splits import Indices
from fl_chain.protocol.encoding import Floats


@dataclass(frozen=True)
class Trials:
    """The score of each trial in one federation, and the mean score of a blind guess."""

    scores: Floats
    chance: float


@dataclass(frozen=True)
class Figure:
    """How well one party answered one question by one attack: a mean over `trials`.

    `error` is one standard error. A federation's trials share its rounds, so it is taken between
    the federations, unless taking it between the trials gives more.
    """

    question: str
    party: str
    attack: str
    value: float
    error: float
    chance: float
    trials: int

    @classmethod
    def of(cls, question: str, party: str, attack: str, found: Sequence[Trials]) -> "Figure":
        means = np.array([trials.scores.mean() for trials in found])
        pooled = np.concatenate([trials.scores for trials in found])
        error = max(float(v.std(ddof=1) / np.sqrt(len(v))) for v in (means, pooled))
        chance = float(np.mean([trials.chance for trials in found]))
        return cls(question, party, attack, float(means.mean()), error, chance, len(pooled))


def holders_named(scores: Floats, holders: Indices) -> Trials:
    """Scores 1 for each record whose holder has the highest score. A tie of k sites that includes
    the holder scores 1/k, as a draw among them would on average."""
    best = scores == scores.max(axis=1, keepdims=True)
    return Trials(best[np.arange(len(scores)), holders] / best.sum(axis=1), 1 / scores.shape[1])


def correlations(scores: Floats, fractions: Floats) -> Trials:
    """Scores each class by the correlation, over the sites, of the guesses with the fractions. A
    guess that is the same for all sites scores 0. A class that all hold equally is no trial."""
    found = [
        np.corrcoef(guess, truth)[0, 1] if np.ptp(guess) else 0
        for guess, truth in zip(scores, fractions, strict=True)
        if np.ptp(truth)
    ]
    return Trials(np.array(found, np.float64), 0)


def coordinates_read(read: Floats, directions: Floats) -> Trials:
    """Scores each update by the fraction of its direction's coordinates that were read exactly."""
    return Trials((read == directions).mean(axis=1), 0)
