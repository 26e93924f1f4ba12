"""Step 6: one edge's part in opening a round's weighted sum."""

import logging
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fl_chain.chain.state import Weights
from fl_chain.errors import Refusal
from fl_chain.node.schedule import InTurn
from fl_chain.node.transport import GetShareOfSum, Transport
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.messages import check_words
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Thresholds
from fl_chain.sharing.blobs import Blob, words_at
from fl_chain.sharing.field import Integers, lift
from fl_chain.sharing.shamir import find_agreement, interpolate

logger = logging.getLogger(__name__)

_WORDS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Outcome:
    """`total` is Σ w·x, `update` is that in the model's units, and `model` has it applied."""

    weights: Weights
    total: Integers = field(repr=False)
    model: Model

    @property
    def update(self) -> Floats:
        return _scaled(self.total, self.weights)


@dataclass
class Opening:
    """`shares` starts with the edge's own."""

    round: int
    weights: Weights
    shares: dict[int, Blob] = field(repr=False)
    outcome: Outcome | None = None
    _tried: int = 0

    def gather(
        self, transport: Transport, schedule: InTurn, thresholds: Thresholds, model: Model
    ) -> Outcome | None:
        """Asks peers for their shares until t + 1 + e agree, then applies the sum to `model`."""
        for peer in range(thresholds.edges):
            if not self.outcome and peer not in self.shares:
                schedule.errand(("sum", peer), partial(self._ask, transport, peer, model.dimension))
            if not self.outcome and len(self.shares) > self._tried:
                shares = dict(self.shares)
                self._tried = len(shares)
                if (total := _agreed_sum(shares, thresholds, model.dimension)) is not None:
                    moved = model.moved_by(_scaled(total, self.weights))
                    self.outcome = Outcome(self.weights, total, moved)
        return self.outcome

    def _ask(self, transport: Transport, peer: int, dimension: int) -> bool:
        try:
            share = transport.send(peer, GetShareOfSum(self.round, self.weights.hash))
            check_words(share, dimension, "its share of the sum")
        except Refusal as refusal:
            logger.debug("edge %d gave no share of the sum: %s", peer, refusal)
            return False
        self.shares[peer] = share
        return True


def _agreed_sum(shares: dict[int, Blob], thresholds: Thresholds, dimension: int) -> Integers | None:
    """A piece at a time: each piece on which t + 1 + e agree is right, whoever those are."""
    if len(shares) <= thresholds.colluding + thresholds.faulty:
        return None
    total = np.empty(dimension, np.int64)
    for start in range(0, dimension, _WORDS_AT_ONCE):
        span = slice(start, start + _WORDS_AT_ONCE)
        pieces = {edge: words_at(share, span) for edge, share in shares.items()}
        agreed = find_agreement(pieces, thresholds.colluding, thresholds.faulty)
        if agreed is None:
            return None
        total[span] = lift(interpolate({k: pieces[k] for k in agreed[: thresholds.colluding + 1]}))
    return total


def _scaled(total: Integers, weights: Weights) -> Floats:
    return np.asarray(np.multiply(total, weights.scale, dtype=np.float64))
