"""Questions the sites through the models of sealed rounds.

A model's change is a sum that names no site. But flags and absences do name sites, and leave them
out of the sum. So a record whose trace fades just when one site is left out is that site's, and a
class that fades then is one that the site has much of.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_chain.lab.probes.views import SealedView, Vector
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.parameters import ClientId

# The attackers see no honest weight. They take each to vary by this fraction from round to round,
# and a record's trace to be off its expected size by that fraction throughout.
_WEIGHT_DEVIATION, _TRACE_DEVIATION = 0.55, 0.3
# Class readings also drift as the model learns: the drift's variance, over that which the weights
# cause, and how much of the drift lasts into the next round.
_DRIFT, _DRIFT_KEPT = 0.5, 0.8


@dataclass(frozen=True)
class HonestSum:
    """The weighted mean of a round's honest updates, and each site's likely fraction of it."""

    update: Vector
    fractions: Floats

    @classmethod
    def of(cls, view: SealedView, sent: Vector, sites: list[ClientId]) -> "HonestSum | None":
        """Takes the directions that the attackers `sent` out of the model's change, by their own
        weights and the step. None after an abort."""
        if view.change is None:
            return None
        own = (view.step * view.weight_fractions).astype(sent.dtype) @ sent
        counted = {*view.cohort} - {*view.flagged, *view.rejected}
        likely = np.array([view.weights_by_size[s] if s in counted else 0 for s in sites])
        update = (view.change - own) / (1 - float(view.weight_fractions.sum()))
        return cls(update, likely / likely.sum())


def holder_scores(traces: Tensor, expected: Tensor, controls: Tensor, fractions: Floats) -> Floats:
    """The log-likelihood that each site holds each record, as records × sites.

    `traces`, `expected` and `controls` have a row for each record and a column for each round, and
    `fractions` a row for each round. Much of a trace's noise is the same from round to round, and
    the controls measure how much, so that it cancels.
    """
    scale = controls.double().square().mean(0).sqrt().clamp(min=1e-30)
    traces, expected, controls = traces / scale, expected / scale, controls / scale
    noise = controls.T @ controls / len(controls)
    noise += torch.eye(len(noise)) * (len(noise) / len(controls)) / 4
    # Sites of one size that were left out of the same rounds cannot be told apart.
    patterns, pattern_of = np.unique(fractions, axis=1, return_inverse=True)
    scores = []
    for pattern in torch.from_numpy(patterns).T:
        mean = expected * pattern
        covariance = noise + torch.diag_embed((_WEIGHT_DEVIATION * mean) ** 2)
        covariance += _TRACE_DEVIATION**2 * mean[:, :, None] * mean[:, None]
        root = torch.linalg.cholesky(covariance)
        misfit = torch.linalg.solve_triangular(root, (traces - mean)[..., None], upper=False)
        scores.append(-misfit.square().sum((1, 2)) / 2 - root.diagonal(0, 1, 2).log().sum(1))
    return torch.stack(scores, dim=1).numpy()[:, pattern_of.ravel()]


def class_scores(readings: Floats, fractions: Floats) -> Floats:
    """Estimates how far each site's fraction of each class is above the mean, as classes × sites.
    It regresses each round's `readings` on the sites' `fractions` of its sum."""
    shifts = fractions - fractions[0]  # so that a fraction that never moves is exactly 0
    shifts -= shifts.mean(0)
    rounds = np.arange(len(shifts))
    noise = np.eye(len(rounds)) + _DRIFT * _DRIFT_KEPT ** np.abs(rounds[:, None] - rounds)
    variance = _WEIGHT_DEVIATION**2 * np.square(fractions).sum(1).mean()
    covariance = shifts @ shifts.T + variance * noise
    return np.asarray(np.linalg.solve(covariance, readings - readings.mean(0)).T @ shifts)
