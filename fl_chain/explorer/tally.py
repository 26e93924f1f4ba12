"""One past tally, from its events."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import eth_abi.abi as codec
from eth_hash.auto import keccak

from fl_chain.chain.abi import Struct
from fl_chain.chain.tallies import Standing, validation_in
from fl_chain.explorer.aggregation import Aggregation
from fl_chain.protocol.messages import cut
from fl_chain.protocol.parameters import Seat
from fl_chain.tallies.validation import Validation

# An edge posts two words for each answer.
_VALIDITY_BYTES = 16


@dataclass(eq=False, kw_only=True)
class Tally(Aggregation):
    """One tally's events. When it opened, the federation had committed `commits` models, the last
    of them in `round`. It scores that model or, if there was none, asks the owner's question.

    `round` is None for a question, and for a model that a predecessor committed.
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

    def standing_after(self, before: Standing) -> Standing:
        """The twin of the contract's changes to its `Standing`."""
        after = replace(before, asked=self.commits or before.asked)
        for log in self.find("PanelFixed"):
            after = replace(after, panel=tuple(log.args["ids"]))
        if not self.committed or not self.commits:
            return after
        if self.committed["result"]["isBest"]:
            return replace(after, best=self.commits, since_best=0, best_model=self.start_hash)
        return replace(after, since_best=after.since_best + 1)

    def _post_size(self, clients: int) -> int:
        return _VALIDITY_BYTES * clients


def hash_result(result: Struct) -> bytes:
    """The hash by which the contract counts the votes for an `ITallies.Result`."""
    fields = result["sumHash"], result["isBest"], result["report"]
    return keccak(codec.encode(["(bytes32,bool,bytes)"], [fields]))
