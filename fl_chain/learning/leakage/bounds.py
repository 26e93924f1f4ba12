"""Tan et al.'s bound: noise of variance σ lets at most κ = ½ Σ ln(1 + λ/σ) nats through."""

from collections.abc import Callable
from dataclasses import dataclass
from math import exp, expm1, log

import numpy as np
from numpy.typing import ArrayLike

from fl_chain.protocol.encoding import Floats


@dataclass(frozen=True)
class Spectrum:
    """Variances along orthogonal directions; each stands for `counts` of them."""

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
        """`sigma` is one variance, or one for each direction."""
        return float(self.counts @ np.log1p(self.variances / sigma)) / 2

    def natural(self, kappa: float) -> float:
        """The σ that lets `kappa` through, rounded towards more noise."""
        return _least_with(lambda sigma: self.kappa(sigma) <= kappa)

    def white(self, kappa: float) -> Floats:
        """Each direction's σ, so that all let the same through."""
        return self.variances / expm1(min(2 * kappa / self.dimension, 700))

    def entropy_floor(self, kappa: float) -> float:
        """The paper's least mean squared error a dimension, with a Gaussian's entropy."""
        if (self.variances <= 0).any():
            return 0
        return exp((self.counts @ np.log(self.variances) - 2 * kappa) / self.dimension)

    def error_floor(self, kappa: float) -> float:
        """The least that `kappa` nats leave of Gaussian data: its distortion-rate function. Never
        below the paper's, and of use where that is zero."""

        def rate(level: float) -> float:
            return float(self.counts @ np.log(np.maximum(self.variances / level, 1))) / 2

        level = _least_with(lambda level: rate(level) <= kappa)
        return float(self.counts @ np.minimum(self.variances, level)) / self.dimension

    def averaged(self, batch: int) -> "Spectrum":
        return Spectrum(self.variances / batch, self.counts)

    def thinned(self, share: float) -> "Spectrum":
        """Bounds any fixed `share` of the coordinates: their eigenvalues are no larger than as many
        of the largest here."""
        order = np.argsort(-self.variances)
        counts = self.counts[order]
        kept = np.clip(np.ceil(share * self.dimension) - (counts.cumsum() - counts), 0, counts)
        return Spectrum(self.variances[order], kept)


def dp_sgd_kappa(batch: int, clip: float, variance: float) -> float:
    """Of one step, for the whole batch. `variance` is the noise's, on the sum of the gradients."""
    return batch * clip**2 / (2 * variance)


def _least_with(holds: Callable[[float], bool]) -> float:
    low, high = log(1e-150), log(1e150)
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(exp(middle)) else (middle, high)
    return exp(high)
