"""An edge's sealing keys: a random one for each round, erased once that round is final.

Every edge gets every box. Under a lasting key, one edge that kept the uploads would need only
another's key, years later, to read them all.
"""

import threading

from fl_chain.chain.aggregation import AggregationContract
from fl_chain.chain.announced_keys import signed_keys
from fl_chain.chain.state import Phase, Status
from fl_chain.node.storage import Store, delete_before
from fl_chain.protocol.boxes import KEY_BYTES, SealingKey
from fl_chain.protocol.identity import Identity
from fl_chain.sharing.blobs import Blob

# One transaction announces the keys of this many rounds.
_ANNOUNCED_AT_ONCE = 16


class SealingKeys:
    """Makes, stores, announces and erases one edge's keys. Any thread may call it."""

    def __init__(
        self, identity: Identity, contract: AggregationContract, store: Store[Blob]
    ) -> None:
        self._identity, self._contract, self._store = identity, contract, store
        self._lock = threading.Lock()
        self._checked: tuple[int, int] | None = None

    def of_round(self, number: int) -> SealingKey:
        """The key for a round. It is on the disk before anyone can learn its public half."""
        if self._contract.kind.version == 1:
            return self._identity.sealing_key
        with self._lock:
            name = (number, "key")
            if name not in self._store.list_keys() or len(self._store.get(name)) != KEY_BYTES:
                self._store.put(name, SealingKey().secret)
            return SealingKey(bytes(self._store.get(name)[:]))

    def announce(self, status: Status) -> bool:
        """Announces new keys if the chain lacks this edge's for the round that takes uploads now,
        or for the next. So it also mends a lost disk, and a reorganisation. True if it did."""
        takes_uploads = status.phase == Phase.RECORDING
        if self._contract.kind.version == 1 or (status.phase.running and not takes_uploads):
            return False
        if self._checked == (status.block, status.now):
            return False
        first, next_round = status.round + (not takes_uploads), status.round + 1
        edge, seating = self._identity, status.seating
        (announced,) = self._contract.announced_keys.announced_by(seating, [edge.address])
        if all(announced.get(n) == self.of_round(n).public for n in {first, next_round}):
            self._checked = status.block, status.now
            return False
        keys = [self.of_round(n).public for n in range(first, first + _ANNOUNCED_AT_ONCE)]
        words = signed_keys(edge, seating, first, keys)
        self._contract.announced_keys.contract.announce(edge, first, words)
        return True

    def erase_before(self, number: int) -> None:
        with self._lock:
            delete_before(self._store, number)
