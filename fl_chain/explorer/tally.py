"""One past tally, from its events."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import eth_abi.abi as codec
from eth_hash.auto import keccak

from fl_chain.chain.abi import Struct
from fl_chain.chain.node import address_from
from fl_chain.chain.tallies import Standing, validation_in
from fl_chain.explorer.aggregation import Aggregation
from fl_chain.explorer.ledger import TalliesState
from fl_chain.protocol.messages import cut
from fl_chain.protocol.parameters import Address, Seat
from fl_chain.tallies.validation import Validation

# An edge posts two words for each answer.
_VALIDITY_BYTES = 16


@dataclass(eq=False, kw_only=True)
class Tally(Aggregation):
    """One tally's events. When it opened, the federation had committed `commits` models, the last
    of them in `round`. It scores that model or, if there was none, asks the owner's question.
    """

    commits: int
    round: int | None

    @cached_property
    def valid(self) -> list[Seat]:
        """The seats whose validity values are zero. The tally must be measured."""
        rows = cut(self.log.packed_measurements, _VALIDITY_BYTES)
        return [seat for seat, row in zip(self.log.cohort, rows, strict=True) if not any(row)]

    @property
    def accepted(self) -> list[Seat]:
        """The seats whose answers were summed."""
        return [seat for log in self.find("AnswersAccepted") for seat in log.args["clients"]]

    @property
    def answered(self) -> tuple[Address, ...]:
        """The accounts in the `accepted` seats."""
        return tuple(map(self.seating.account_of, self.accepted))

    @property
    def panel(self) -> tuple[Address, ...]:
        """The panel, if this tally fixed it."""
        fixed = self.find("PanelFixed")
        return tuple(address_from(account) for log in fixed for account in log.args["accounts"])

    @property
    def committed(self) -> dict[str, Any] | None:
        """The arguments of its `TallyCommitted`, once it has one."""
        return next((log.args for log in self.find("TallyCommitted")), None)

    @property
    def result_hash(self) -> bytes | None:
        """What the edges voted for, if that was committed."""
        return hash_result(self.committed["result"]) if self.committed else None

    @cached_property
    def validation(self) -> Validation | None:
        return validation_in(self.committed) if self.committed else None

    def standing_during(self, before: TalliesState) -> Standing:
        """The standing that its edges went by. It drops a best model once more than e of the edges
        that committed the last scores have gone."""
        standing = before.standing
        if self.panel:
            standing = replace(standing, panel=self.panel)
        if not self.commits:
            return standing
        gone = sum(self.seating.edge_of(judge) is None for judge in before.judges)
        if gone > self.seating.thresholds.faulty:
            standing = replace(standing, best=0, since_best=0)
        return replace(standing, asked=self.commits)

    def state_after(self, before: TalliesState) -> TalliesState:
        """The twin of the contract's changes to its `Standing`."""
        during = self.standing_during(before)
        if not self.committed or not self.commits:
            return TalliesState(self.number, during, before.judges)
        if self.committed["result"]["isBest"]:
            after = replace(during, best=self.commits, since_best=0, best_model=self.start_hash)
        else:
            after = replace(during, since_best=during.since_best + 1)
        return TalliesState(self.number, after, tuple(edge.account for edge in self.seating.edges))

    def _post_size(self, clients: int) -> int:
        return _VALIDITY_BYTES * clients


def hash_result(result: Struct) -> bytes:
    """The hash by which the contract counts the votes for an `ITallies.Result`."""
    fields = result["sumHash"], result["isBest"], result["report"]
    return keccak(codec.encode(["(bytes32,bool,bytes)"], [fields]))
