"""What a past round and a past tally have in common: the events of `Aggregation.sol`."""

from dataclasses import dataclass, field
from functools import cached_property

from fl_chain.chain.round_log import RoundLog
from fl_chain.explorer.ledger import Log, Transaction
from fl_chain.protocol.parameters import BEFORE_TALLIES, Seating

_BRIEF_EVENTS = (
    *("RoundSealed", "ClientFlagged", "ClientRejected", "WeightsFixed", "FilteringWeakened"),
    *("EdgeNamed", "RoundAborted", "ModelCommitted", "VerdictFixed", "WeightsCapped"),
    "NotesWritten",
)


@dataclass(eq=False)
class Aggregation:
    """The events of one round or tally, with its seating. `start_hash` is what its uploads are
    about: the model that a round trained on, or a tally's subject."""

    number: int
    start_hash: bytes
    seating: Seating
    logs: list[Log] = field(default_factory=list)

    @property
    def noun(self) -> str:
        return "tally" if self.number > BEFORE_TALLIES else "round"

    @property
    def ordinal(self) -> int:
        """The number that people see. Rounds and tallies both count from 1."""
        return self.number % BEFORE_TALLIES

    @property
    def name(self) -> str:
        return f"{self.noun} {self.ordinal}"

    def find(self, *names: str) -> list[Log]:
        return [log for log in self.logs if log.name in names]

    @cached_property
    def brief(self) -> RoundLog:
        """How it ended. It decodes only a few small events, so it is quicker than `log`."""
        return RoundLog(log.event for log in self.find(*_BRIEF_EVENTS))

    @cached_property
    def log(self) -> RoundLog:
        """The events as they are on the chain: in a sealed round, with padded measurements."""
        return RoundLog(log.event for log in self.logs)

    @property
    def transactions(self) -> list[Transaction]:
        return list(dict.fromkeys(log.transaction for log in self.logs))

    @property
    def gas(self) -> int:
        return sum(transaction.gas for transaction in self.transactions)

    @property
    def is_measured(self) -> bool:
        """Whether the contract has reconstructed all of the cohort's measurements."""
        count = len(self.brief.cohort)
        return count > 0 and len(self.log.packed_measurements) == self._post_size(count)

    def _post_size(self, clients: int) -> int:
        raise NotImplementedError
