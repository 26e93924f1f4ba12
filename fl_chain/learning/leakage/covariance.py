"""Estimates a covariance safely from above, from few examples and without a d × d matrix.

In any fixed orthonormal basis, the variances along it bound κ from above (Hadamard's inequality),
and so does their mean over any of its directions (Jensen's). A sample's own eigenvalues do not:
they are too small in the directions that it misses. So half of the examples choose the basis, the
other half measure along it, and all the remaining directions are pooled.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fl_chain.learning.leakage.bounds import Spectrum

_DIRECTIONS = 64
_STANDARD_ERRORS = 3
# With fewer examples than this, no estimate from the data alone is safe.
MIN_EXAMPLES = 16
# No direction's variance counts as less than this fraction of the mean, so each gets some noise.
_NARROWEST = 0.01


@dataclass(frozen=True)
class Covariance:
    """An upper estimate of a covariance, as variances along a few directions. `basis` has a column
    for each of the spectrum's variances but the last, which pools all other directions."""

    basis: Tensor
    spectrum: Spectrum

    @classmethod
    def of(cls, rows: Tensor, widest: float | Tensor) -> "Covariance":
        """Estimates the covariance of `rows`, which must be in random order. `widest` is the
        variance to assume for a feature where the data says too little."""
        count, dimension = rows.shape
        if count < MIN_EXAMPLES:
            pooled = max(
                float(torch.as_tensor(widest).mean()), float(rows.var(0, correction=0).mean())
            )
            return cls(
                rows.new_zeros(dimension, 0),
                Spectrum(np.array([pooled]), np.array([dimension], float)),
            )
        mean = rows[: count // 2].mean(0)
        choosing, measuring = rows[: count // 2] - mean, rows[count // 2 :] - mean
        basis = choosing[: min(_DIRECTIONS, dimension - 1, len(choosing) - 1)].T
        for _ in range(2):
            basis = torch.linalg.qr(choosing.T @ (choosing @ basis)).Q
        along = choosing @ basis
        basis = basis @ torch.linalg.eigh(along.T @ along).eigenvectors

        along = measuring @ basis
        rest = torch.addmm(measuring, along, basis.T, alpha=-1).norm(dim=1, keepdim=True)
        squares = torch.cat([along, rest], 1).double().square()
        errors = squares.std(0) / len(squares) ** 0.5 + squares.amax(0) / len(squares)
        counts = np.r_[np.ones(basis.shape[1]), dimension - basis.shape[1]]
        totals = (squares.mean(0) + _STANDARD_ERRORS * errors).numpy()
        least = _NARROWEST * totals.sum() / dimension or float(torch.as_tensor(widest).mean())
        return cls(basis, Spectrum(np.maximum(totals / counts, least), counts))
