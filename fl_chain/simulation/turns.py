"""Lets a simulation's edges take turns in one thread, and moves the chain when all are idle."""

from collections.abc import Callable, Sequence

from fl_chain.chain import development
from fl_chain.chain.aggregation import AggregationContract
from fl_chain.chain.state import Status
from fl_chain.errors import RoundFailed
from fl_chain.node.edge_steps import EdgeSteps
from fl_chain.node.scheduler import TURNS


class Turns:
    """Plays the rounds of one `contract`, or its tallies."""

    def __init__(
        self,
        contract: AggregationContract,
        edges: Callable[[], Sequence[EdgeSteps]],
        confirmations: int,
    ) -> None:
        self._contract, self._edges, self._confirmations = contract, edges, confirmations
        self._next = 0

    def play_phase(self, status: Status) -> Status:
        """Lets the edges work until the phase of `status` is over, and gives the new status."""
        phase = status.phase
        while status.phase == phase:
            if not self._let_an_edge_act():
                self._wait(status)
            status = self._contract.status()
        if not status.phase.running:
            while self._let_an_edge_act():  # to name liars, and to fetch the new model
                pass
        return status

    def _let_an_edge_act(self) -> bool:
        """Lets one edge take a step, and says whether any could.

        Edges take turns, so that each does its part, as when they run side by side. One that stands
        by acts only after passing its turns.
        """
        edges = self._edges()
        for _ in range(TURNS * len(edges)):
            edge, self._next = edges[self._next], (self._next + 1) % len(edges)
            if edge.step():
                return True
        return False

    def _wait(self, status: Status) -> None:
        """Unblocks idle edges: mines the confirmations, or else skips to the next deadline."""
        node = self._contract.node
        if self._confirmations:
            development.mine(node, self._confirmations)
            if self._let_an_edge_act():
                return None
        for deadline in status.deadlines:
            if status.now <= deadline:
                return development.skip_time(node, deadline - status.now + 1)
        raise RoundFailed(
            f"{status.name} is stuck while {status.phase.name.lower()}: "
            f"more than faulty_edges={status.seating.thresholds.faulty} edges are dead or lying"
        )
