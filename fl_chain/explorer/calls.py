"""Traces a round's or a tally's events to the transactions that made them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fl_chain.chain.node import to_hex
from fl_chain.explorer.aggregation import Aggregation
from fl_chain.explorer.ledger import Log


@dataclass
class Calls:
    """Finds the call behind each event. `indirect` counts the events that it could not trace, as
    their calldata went through another contract."""

    past: Aggregation
    indirect: int = 0

    def of(self, log: Log) -> dict[str, Any] | None:
        self.indirect += log.transaction.arguments is None
        return log.transaction.arguments

    def mismatches(self, name: str, function: str, **same: str) -> Iterator[str]:
        """Checks that each edge's event `name` came from its own call of `function`. `same` maps
        the event's arguments to those of the call that they must equal."""
        seen = set()
        for log in self.past.find(name):
            edge, call = log.args["edge"], self.of(log)
            if edge in seen:
                yield f"edge {edge} has two of {name}"
            seen.add(edge)
            if call is None:
                continue
            if log.transaction.sender != to_hex(self.past.seating.edges[edge].account):
                yield f"{name} of edge {edge} was sent by another account"
            said = log.transaction.function == function and call["number"] == self.past.number
            if not said or any(log.args[ours] != call[theirs] for ours, theirs in same.items()):
                yield f"{name} of edge {edge} is not what its transaction said"
