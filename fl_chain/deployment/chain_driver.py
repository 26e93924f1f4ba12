"""Keeps rounds and blocks coming in a deployment, where no simulation does that."""

import logging
import time

from fl_chain.chain.state import Status
from fl_chain.errors import Reverted
from fl_chain.node.edge import Edge

logger = logging.getLogger(__name__)

_LONGEST_QUIET_SECONDS = 60


class ChainDriver:
    """Sends, for one edge, the transactions that no step of a round calls for. Each method says
    whether it sent one."""

    def __init__(self, edge: Edge) -> None:
        self._edge = edge
        self._block, self._block_seen_at = -1, 0.0

    def open_round(self) -> bool:
        """Opens the next round, once the last one's end is confirmed."""
        edge, state = self._edge, self._edge.state
        status = state.status
        if status.phase.running or status.finished or not edge.is_ready_for_a_round(status):
            return False
        if edge.identity.edge_keys not in state.membership.edges or not self._is_settled(status):
            return False
        if not edge.has_turn(status, ("open", status.latest_amendment)):
            return False
        try:
            edge.contract.open_round(edge.identity)
        except Reverted as refusal:
            logger.debug("%s", refusal)
            return False
        return True

    def force_block(self) -> bool:
        """Sends an empty transaction where a deadline or a confirmation waits for a block. Some
        chains make one only for a transaction, and their clock stands still in between."""
        edge, status, now = self._edge, self._edge.state.status, time.monotonic()
        if status.block != self._block:
            self._block, self._block_seen_at = status.block, now
        quiet = now - self._block_seen_at
        if quiet < min(status.seating.deadlines.relay / 4, _LONGEST_QUIET_SECONDS):
            return False
        overdue = any(0 <= deadline - status.now < quiet - 1 for deadline in status.deadlines)
        if not overdue and not edge.awaiting_blocks and self._is_settled(status):
            return False
        if not edge.has_turn(status, ("force block", status.block)):
            return False
        edge.contract.node.send(edge.identity, edge.identity.address, b"")
        return True

    def _is_settled(self, status: Status) -> bool:
        """Whether the round's start, or its end, is confirmed."""
        confirmed = self._edge.confirmed(status)
        if confirmed is None or confirmed.invitation != status.invitation:
            return False
        return confirmed.phase.running == status.phase.running
