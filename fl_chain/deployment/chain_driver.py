"""Keeps rounds and blocks coming in a deployment, where no simulation does that."""

import logging
import time

from fl_chain.chain.state import Status
from fl_chain.errors import Refusal, Reverted
from fl_chain.node.edge import Edge
from fl_chain.node.edge_steps import EdgeSteps

logger = logging.getLogger(__name__)

_LONGEST_QUIET_SECONDS = 60
# On a chain younger than this, the final block may stay the first one though blocks are added.
_YOUNG_CHAIN_BLOCKS = 128


class ChainDriver:
    """Sends, for one edge, the transactions that no step of a round or a tally calls for. Each
    method says whether it sent one."""

    def __init__(self, edge: Edge) -> None:
        self._edge, self._blocks = edge, _BlockDriver(edge)
        self._tally_blocks = _BlockDriver(edge.tallies) if edge.tallies else None

    def step(self) -> bool:
        """Takes a step in the round and one in the tally, or else starts whichever is due."""
        edge = self._edge
        is_busy = edge.step()
        if tallies := edge.active_tallies:
            is_busy |= tallies.step() or tallies.ask_for_scores(edge.state.status)
        try:
            return is_busy or self.open_round() or self.force_block()
        except Refusal as obstacle:  # mostly a read that a new block overtook
            logger.info("%s: %s", edge.state.status.name, obstacle)
            return False

    def open_round(self) -> bool:
        """Opens the next round, once the last one's end is confirmed."""
        edge, state = self._edge, self._edge.state
        status = state.status
        if status.phase.running or status.finished or not edge.is_ready_for_a_round(status):
            return False
        if edge.active_tallies and edge.active_tallies.holds_back(status):
            return False
        if edge.identity.edge_keys not in state.membership.edges or not self._blocks.is_settled(
            status
        ):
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
        for_tally = self._tally_blocks if self._edge.active_tallies else None
        return self._blocks.force_block() or bool(for_tally and for_tally.force_block())


class _BlockDriver:
    """Keeps blocks coming for an edge's rounds, or for its tallies."""

    def __init__(self, edge: EdgeSteps) -> None:
        self._edge = edge
        self._block, self._block_seen_at = -1, 0.0
        # The last block that it forced, and the final block before that one.
        self._forced = (-1, -1)

    def force_block(self) -> bool:
        """Sends an empty transaction where a deadline or a confirmation waits for a block. Some
        chains make one only for a transaction, and their clock stands still in between."""
        edge, status, now = self._edge, self._edge.state.status, time.monotonic()
        if status.block != self._block:
            self._block, self._block_seen_at = status.block, now
        quiet = now - self._block_seen_at
        in_a_run = self._is_in_a_run(status)
        if not in_a_run and quiet < min(status.seating.deadlines.relay / 4, _LONGEST_QUIET_SECONDS):
            return False
        overdue = any(0 <= deadline - status.now < quiet - 1 for deadline in status.deadlines)
        if not overdue and not edge.awaiting_blocks and self.is_settled(status):
            self._forced = (-1, -1)
            return False
        if not in_a_run and not edge.has_turn(status, ("force block", status.block)):
            return False
        final = self._final_block(status)
        sent = edge.contract.node.send(edge.identity, edge.identity.address, b"")
        self._forced = int(sent.receipt["blockNumber"], 16), final
        return True

    def _is_in_a_run(self, status: Status) -> bool:
        """Whether the latest block is one that it forced, and that brought finality nearer. Then
        the next may follow at once: to wait before each of 64 blocks would outlast the deadline."""
        forced, final_before = self._forced
        if status.block != forced:
            return False
        final = self._final_block(status)
        return final > final_before or (final == 0 and forced < _YOUNG_CHAIN_BLOCKS)

    def _final_block(self, status: Status) -> int:
        return self._edge.finality.last_block(self._edge.contract.node, status.block)

    def is_settled(self, status: Status) -> bool:
        """Whether the round's start, or its end, is confirmed."""
        confirmed = self._edge.confirmed(status)
        if confirmed is None or confirmed.invitation != status.invitation:
            return False
        return confirmed.phase.running == status.phase.running
