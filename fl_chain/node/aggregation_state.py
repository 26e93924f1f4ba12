"""What an edge holds of the current round, or of the current tally."""

import threading
from abc import ABC, abstractmethod

from fl_chain.chain.aggregation import AggregationContract
from fl_chain.chain.state import Status
from fl_chain.errors import Refusal
from fl_chain.node.inbox import Inbox
from fl_chain.node.journal import Journal
from fl_chain.node.opening import SharesOfSum
from fl_chain.node.sealing_keys import SealingKeys
from fl_chain.node.storage import UploadStorage, delete_before
from fl_chain.node.transport import Transport
from fl_chain.protocol.identity import Identity


class AggregationState(ABC):
    """The chain's `status` as last seen, and the work on it. An edge's steps and its request
    handler share this across threads. `inbox` and `opening` go when the next round begins."""

    def __init__(
        self,
        identity: Identity,
        contract: AggregationContract,
        transport: Transport,
        storage: UploadStorage,
    ) -> None:
        self.identity, self.contract, self.transport = identity, contract, transport
        self.storage, self.journal = storage, Journal(storage.journal)
        self.sealing_keys = SealingKeys(identity, contract, storage.sealing_keys)
        self.status = contract.status()
        self.inbox: Inbox | None = None
        self.opening: SharesOfSum | None = None
        self._objection = ""
        self._lock = threading.RLock()

    @property
    def index(self) -> int | None:
        """Its index among the round's edges; None before its first round, and after its last."""
        return self.status.seating.edge_of(self.identity.address)

    def refresh(self) -> Status:
        """Reads the chain, and turns to a new round once it has all that this needs."""
        with self._lock:  # or an older status could overtake a newer
            self.status = status = self.contract.status()
            held = self.inbox.invitation if self.inbox else None
            if status.phase.running and status.invitation != held:
                self._begin_round(status)
            return status

    def inbox_of(self, number: int) -> Inbox:
        """Raises `Refusal` unless this is the current round, and this edge can work in it."""
        if self.is_behind(number):
            self.refresh()
        if (inbox := self.inbox) is not None and inbox.invitation.round == number:
            return inbox
        if number == self.status.round and self.status.phase.running:
            raise Refusal(self._objection or f"this edge has no part in {self.status.name}")
        raise Refusal(f"round {number} is not the current round")

    def is_behind(self, number: int) -> bool:
        """Whether it must read the chain before it can work in this round."""
        return (inbox := self.inbox) is None or inbox.invitation.round < number

    @abstractmethod
    def _prepare(self, status: Status) -> int:
        """Gets ready for a round that it has a part in, and gives the length of an upload. Raises
        `Refusal` to stay out of it."""

    def _begin_round(self, status: Status) -> None:
        self._end_round()
        if (index := self.index) is None:
            return
        try:
            dimension = self._prepare(status)
        except Refusal as objection:
            self._objection = f"this edge stays out of {status.name}, as {objection}"
            return
        self.inbox = Inbox(
            status.invitation,
            dimension,
            index,
            self.identity,
            self.sealing_keys.of_round(status.round),
            self.transport.among(status.seating),
            self.storage.uploads,
        )

    def _end_round(self) -> None:
        self.inbox = self.opening = None
        self._objection = ""

    def _erase_before(self, number: int) -> None:
        """Deletes earlier rounds' uploads and sealing keys. The journal's write must come after: on
        a full disk, these deletions make room for it."""
        if self.inbox and self.inbox.invitation.round < number:
            self._end_round()
        delete_before(self.storage.uploads, number)
        self.sealing_keys.erase_before(number)
