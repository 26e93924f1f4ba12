"""Step 6: one edge's part in opening a round's weighted sum."""

import logging
from dataclasses import dataclass, field

import numpy as np

from fl_chain.chain.state import Weights
from fl_chain.errors import Refusal
from fl_chain.node.transport import GetShareOfSum, Transport
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.messages import read_words
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Thresholds
from fl_chain.sharing.field import Integers, Words, lift
from fl_chain.sharing.shamir import find_agreement, interpolate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """`total` is Σ w·x, `update` is that in the model's units, and `model` has it applied."""

    weights: Weights
    total: Integers = field(repr=False)
    update: Floats = field(repr=False)
    model: Model


@dataclass
class Opening:
    """`shares` starts with the edge's own."""

    round: int
    weights: Weights
    shares: dict[int, Words] = field(repr=False)
    outcome: Outcome | None = None

    def gather(self, transport: Transport, thresholds: Thresholds, model: Model) -> Outcome | None:
        """Asks peers for their shares until t + 1 + e agree, then applies the sum to `model`."""
        for peer in range(thresholds.edges):
            if self.outcome or peer in self.shares:
                continue
            try:
                answer = transport.send(peer, GetShareOfSum(self.round, self.weights.hash))
                self.shares[peer] = read_words(answer, model.dimension, "its share of the sum")
            except Refusal as refusal:
                logger.info("edge %d gave no share of the sum: %s", peer, refusal)
                continue
            if agreed := find_agreement(self.shares, thresholds.colluding, thresholds.faulty):
                basis = agreed[: thresholds.colluding + 1]
                total = lift(interpolate({edge: self.shares[edge] for edge in basis}))
                update = np.multiply(total, self.weights.scale, dtype=np.float64)
                self.outcome = Outcome(self.weights, total, update, model.moved_by(update))
        return self.outcome
