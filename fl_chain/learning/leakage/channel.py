"""Draws Gaussian noise and shapes it as the natural, the white or the personalised channel."""

from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

from fl_chain.learning.leakage.covariance import Covariance
from fl_chain.learning.secret_noise import secret_normal


def covariance_of(rows: Tensor, weights: Tensor | None = None) -> Covariance:
    """Estimates the covariance of `rows`, with each feature divided by the root of its weight."""
    weights = torch.ones(rows.shape[1]) if weights is None else weights
    # Pixels from 0 to 1 vary by at most ¼, and standardised features by 1.
    low, high = map(float, rows.aminmax())
    widest = 0.25 if low >= 0 and high <= 1 else max(1, low**2, high**2)
    shuffled = rows[torch.randperm(len(rows), generator=torch.Generator())]
    return Covariance.of(shuffled.div_(weights.sqrt()), widest / weights)


@dataclass(frozen=True)
class Channel:
    """Gaussian noise to add to flattened examples.

    `sigmas` holds the noise's variance along each column of `basis`, and last its variance in all
    other directions. Each feature's noise is then scaled by the root of its entry in `weights`.
    `signal` is the data's mean variance.
    """

    basis: Tensor
    sigmas: Tensor
    weights: Tensor
    signal: float

    @classmethod
    def fit(
        cls, rows: Tensor, kappa: float, white: bool, weights: Tensor | None = None
    ) -> "Channel":
        """Calibrates a channel to let at most `kappa` nats of each row through. It is the white
        channel if `white`, else the natural one; `weights` personalise it."""
        dimension = rows.shape[1]
        weights = torch.ones(dimension) if weights is None else weights.float()
        covariance = covariance_of(rows, weights)
        spectrum = covariance.spectrum
        signal = float(spectrum.counts @ spectrum.variances) / dimension
        if white:
            return cls(covariance.basis, torch.tensor(spectrum.white(kappa)), weights, signal)
        return cls.plain(spectrum.natural(kappa), weights, signal)

    @classmethod
    def plain(cls, sigma: float, weights: Tensor, signal: float = 1) -> "Channel":
        """Makes a channel with the variance `sigma` in every direction, before `weights` apply."""
        return cls(
            torch.zeros(len(weights), 0),
            torch.tensor([sigma], dtype=torch.float64),
            weights,
            signal,
        )

    @property
    def sigma(self) -> float:
        """The noise's variance, averaged over all directions."""
        dimension, chosen = self.basis.shape
        return float(self.sigmas[:-1].sum() + self.sigmas[-1] * (dimension - chosen)) / dimension

    @property
    def shrinkage(self) -> float:
        """The factor that brings noised data back to the scale of the clean data, so that the same
        learning rate serves."""
        return sqrt(self.signal / (self.signal + self.sigma))

    def noised(self, rows: Tensor) -> Tensor:
        """Returns a copy of `rows` with fresh, secret noise added."""
        return self.coloured(secret_normal(rows.numel()).view(rows.shape)).add_(rows)

    def coloured(self, standard: Tensor) -> Tensor:
        """Turns standard normal rows into noise with this channel's covariance."""
        return self._scaled(standard, 0.5).mul_(self.weights.sqrt())

    def whitened(self, rows: Tensor) -> Tensor:
        """Undoes `coloured`: it maps rows to units in which this channel's noise is standard."""
        return self._scaled(rows / self.weights.sqrt(), -0.5)

    def _scaled(self, rows: Tensor, power: float) -> Tensor:
        factors = (self.sigmas.clamp(min=1e-30) ** power).float()
        along = (rows @ self.basis) * (factors[:-1] - factors[-1])
        return torch.addmm(rows, along, self.basis.T, beta=float(factors[-1]))
