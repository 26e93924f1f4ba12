"""Collects the peers' shares of a round's weighted sum, or of a tally's, until it can be opened."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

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


Opened = TypeVar("Opened")


@dataclass
class SharesOfSum:
    """One edge's progress in opening one sum. `shares` go by edge, and start with its own."""

    round: int
    weights_hash: bytes
    shares: dict[int, Blob] = field(repr=False)
    _shares_tried: int = field(default=0, init=False)

    def collect(
        self,
        transport: Transport,
        scheduler: Scheduler,
        edges: int,
        open_: Callable[[Mapping[int, Blob]], Opened | None],
    ) -> Opened | None:
        """Asks peers for their shares until `open_` finds that enough agree."""
        words = len(next(iter(self.shares.values()))) // 8
        for peer in range(edges):
            if peer not in self.shares:
                scheduler.exchange(("sum", peer), partial(self._ask, transport, peer, words))
            if len(self.shares) > self._shares_tried:
                shares = dict(self.shares)  # other threads may add to it
                self._shares_tried = len(shares)
                if (opened := open_(shares)) is not None:
                    return opened
        return None

    def _ask(self, transport: Transport, peer: int, words: int) -> bool:
        try:
            share = transport.send(peer, GetShareOfSum(self.round, self.weights_hash))
            check_words(share, words, "its share of the sum")
        except Refusal as refusal:
            logger.debug("edge %d gave no share of the sum: %s", peer, refusal)
            return False
        self.shares[peer] = share
        return True


@dataclass
class Opening(SharesOfSum):
    """The opening of a round's sum, under these `weights`."""

    weights: Weights
    opened: OpenedSum | None = None

    def gather(
        self, transport: Transport, scheduler: Scheduler, thresholds: Thresholds, start: Trajectory
    ) -> OpenedSum | None:
        """Collects shares until enough agree, then steps from `start` by the sum."""
        open_ = partial(open_sum, thresholds=thresholds, weights=self.weights, start=start)
        self.opened = self.opened or self.collect(transport, scheduler, thresholds.edges, open_)
        return self.opened
