"""Computes Tan et al.'s bound on leakage: noise of variance σ lets at most κ = ½ Σ ln(1 + λ/σ) nats
through, where the λ are the eigenvalues of the data's covariance."""

from collections.abc import Callable
from dataclasses import dataclass
from math import exp, expm1, log

import numpy as np
from numpy.typing import ArrayLike

from fl_chain.protocol.encoding import Floats


@dataclass(frozen=True)
class Spectrum:
    """The data's variances along orthogonal directions. `counts[i]` directions have the variance
    `variances[i]`."""

    variances: Floats
    counts: Floats

    @classmethod
    def of(cls, eigenvalues: ArrayLike) -> "Spectrum":
        variances = np.asarray(eigenvalues, np.float64)
        return cls(variances, np.ones_like(variances))

    @property
    def dimension(self) -> int:
        return round(float(self.counts.sum()))

    def kappa(self, sigma: float | Floats) -> float:
        """Returns the bound κ under noise of variance `sigma`: one value, or one for each
        variance."""
        return float(self.counts @ np.log1p(self.variances / sigma)) / 2

    def natural(self, kappa: float) -> float:
        """Returns the natural channel's noise variance: the one σ for all directions that lets
        `kappa` through, rounded towards more noise."""
        return _least_with(lambda sigma: self.kappa(sigma) <= kappa)

    def white(self, kappa: float) -> Floats:
        """Returns the white channel's noise variances: a σ for each direction, so that each lets an
        equal part of `kappa` through."""
        return self.variances / expm1(min(2 * kappa / self.dimension, 700))

    def entropy_floor(self, kappa: float) -> float:
        """Returns the paper's lower bound on a reconstruction's mean squared error for each
        dimension, taking the data's entropy to be a Gaussian's."""
        if (self.variances <= 0).any():
            return 0
        return exp((self.counts @ np.log(self.variances) - 2 * kappa) / self.dimension)

    def error_floor(self, kappa: float) -> float:
        """Returns the least mean squared error with which `kappa` nats can reconstruct Gaussian
        data: its distortion-rate function. It is never below `entropy_floor`, and is of use where
        that is zero."""

        def rate(level: float) -> float:
            return float(self.counts @ np.log(np.maximum(self.variances / level, 1))) / 2

        level = _least_with(lambda level: rate(level) <= kappa)
        return float(self.counts @ np.minimum(self.variances, level)) / self.dimension

    def averaged(self, batch: int) -> "Spectrum":
        """Returns the spectrum of the mean of `batch` independent examples."""
        return Spectrum(self.variances / batch, self.counts)

    def thinned(self, fraction: float) -> "Spectrum":
        """Returns a spectrum that bounds that of any fixed `fraction` of the coordinates.
        Their eigenvalues are no larger than as many of the largest here."""
        order = np.argsort(-self.variances)
        counts = self.counts[order]
        kept = np.clip(np.ceil(fraction * self.dimension) - (counts.cumsum() - counts), 0, counts)
        return Spectrum(self.variances[order], kept)


def dp_sgd_kappa(batch: int, clip: float, variance: float) -> float:
    """Returns the bound κ of one DP-SGD step, for the whole batch. `variance` is that of the noise
    on the sum of the gradients."""
    return batch * clip**2 / (2 * variance)


def _least_with(holds: Callable[[float], bool]) -> float:
    """Finds, by bisection, the least positive value from which `holds` is true."""
    low, high = log(1e-150), log(1e150)
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(exp(middle)) else (middle, high)
    return exp(high)
