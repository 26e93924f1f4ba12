"""Encodes an update as a public norm and an integer direction of fixed length, so that there is no
clipping range to tune."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_chain.errors import UnusableUpdate
from fl_chain.sharing.field import Integers, chunks

# B in docs/protocol.md: the greatest length of a direction that the contract accepts.
BOUND = 2**23
# The length that directions are scaled to. It leaves room for rounding, which moves a direction by
# at most √d / 2: that is 2^15 at the largest dimension.
UNIT = BOUND - 2**15
MIN_SQUARED_NORM = (BOUND - 2**16) ** 2
MAX_DIMENSION = 2**32

# Norms, steps and scores are fixed-point numbers with 18 decimals.
ONE = 10**18
DEFAULT_MAX_NORM = 10**9 * ONE
# Any smaller norm would be declared with fewer than seven digits.
MIN_NORM = 10**6

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Encoded:
    """An update as a client sends it. `norm` is in fixed point, and `direction` has length `UNIT`,
    but for rounding."""

    norm: int
    direction: Integers = field(repr=False)


def checked_norm(values: Floats, max_norm: int = DEFAULT_MAX_NORM) -> float:
    """Returns an update's norm, or raises `UnusableUpdate`, with the cause, if it cannot be sent.
    The result is a plain float, while `max_norm` is in fixed point."""
    with np.errstate(over="ignore", invalid="ignore"):
        # Not BLAS, whose sums depend on the number of threads.
        length = float(np.sqrt(np.einsum("i,i", values, values)))
    if not MIN_NORM <= length * ONE < max_norm:
        if not np.isfinite(values).all():
            raise UnusableUpdate("the update is not finite: it holds NaN or infinity")
        if not values.any():
            raise UnusableUpdate("the update is zero")
        raise UnusableUpdate(
            f"the update's norm, {length:.3g}, is outside the range from {MIN_NORM / ONE:g} to "
            f"{max_norm / ONE:g}"
        )
    return length


def encode(update: NDArray[Any], max_norm: int = DEFAULT_MAX_NORM) -> Encoded:
    """Splits an update into its norm and its direction, or raises `UnusableUpdate`."""
    values = update.astype(np.float64)
    length = checked_norm(values, max_norm)
    direction = values.view(np.int64)
    for span in chunks(values.size):  # in place, and while each piece is in the cache
        direction[span] = np.rint(values[span] * (UNIT / length))
    return Encoded(int(length * ONE), direction)
