"""Collects the peers' shares of a round's weighted sum, until it can be opened."""

import logging
from dataclasses import dataclass, field
from functools import partial

from fl_chain.errors import Refusal
from fl_chain.node.scheduler import Scheduler
from fl_chain.node.transport import GetShareOfSum, Transport
from fl_chain.protocol.messages import check_words
from fl_chain.protocol.opening import OpenedSum, open_sum
from fl_chain.protocol.parameters import Thresholds
from fl_chain.protocol.server_step import Trajectory
from fl_chain.protocol.weighing import Weights
from fl_chain.sharing.blobs import Blob

logger = logging.getLogger(__name__)


@dataclass
class Opening:
    """One edge's progress in opening one sum. `shares` go by edge, and start with its own."""

    round: int
    weights: Weights
    weights_hash: bytes
    shares: dict[int, Blob] = field(repr=False)
    opened: OpenedSum | None = None
    _shares_tried: int = 0

    def gather(
        self, transport: Transport, scheduler: Scheduler, thresholds: Thresholds, start: Trajectory
    ) -> OpenedSum | None:
        """Asks peers for their shares until enough agree, then steps from `start` by the sum."""
        for peer in range(thresholds.edges):
            if not self.opened and peer not in self.shares:
                ask = partial(self._ask, transport, peer, start.model.dimension)
                scheduler.exchange(("sum", peer), ask)
            if not self.opened and len(self.shares) > self._shares_tried:
                shares = dict(self.shares)  # other threads may add to it
                self._shares_tried = len(shares)
                self.opened = open_sum(shares, thresholds, self.weights, start)
        return self.opened

    def _ask(self, transport: Transport, peer: int, dimension: int) -> bool:
        try:
            share = transport.send(peer, GetShareOfSum(self.round, self.weights_hash))
            check_words(share, dimension, "its share of the sum")
        except Refusal as refusal:
            logger.debug("edge %d gave no share of the sum: %s", peer, refusal)
            return False
        self.shares[peer] = share
        return True
