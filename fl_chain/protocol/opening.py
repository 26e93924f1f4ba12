"""Step 6: reconstructs the weighted sum from the edges' shares, and moves the model by it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Thresholds
from fl_chain.protocol.server_step import Trajectory
from fl_chain.protocol.weighing import Weights
from fl_chain.sharing.blobs import Blob, words_at
from fl_chain.sharing.field import Integers, lift
from fl_chain.sharing.shamir import find_agreement, interpolate

_WORDS_AT_ONCE = 2**16


@dataclass(frozen=True)
class OpenedSum:
    """`total` is Σ w·x in integers, and `model` is the next one, which it gives."""

    weights: Weights
    total: Integers = field(repr=False)
    model: Model

    @property
    def update(self) -> Floats:
        """The sum in the model's units, before the server's rate and momentum."""
        return _scaled(self.total, self.weights)


def open_sum(
    shares: Mapping[int, Blob], thresholds: Thresholds, weights: Weights, start: Trajectory
) -> OpenedSum | None:
    """Steps from `start` by the sum; None until t + 1 + e of the edges' `shares` agree on it."""
    if len(shares) <= thresholds.colluding + thresholds.faulty:
        return None
    total = np.empty(start.model.dimension, np.int64)
    # A piece on which enough edges agree is right, even if others agree on the next.
    for first in range(0, len(total), _WORDS_AT_ONCE):
        span = slice(first, first + _WORDS_AT_ONCE)
        pieces = {edge: words_at(share, span) for edge, share in shares.items()}
        agreed = find_agreement(pieces, thresholds.colluding, thresholds.faulty)
        if agreed is None:
            return None
        total[span] = lift(interpolate({k: pieces[k] for k in agreed[: thresholds.colluding + 1]}))
    return OpenedSum(weights, total, start.after(_scaled(total, weights)).model)


def _scaled(total: Integers, weights: Weights) -> Floats:
    return np.asarray(np.multiply(total, weights.scale, dtype=np.float64))
