"""An edge's record of the sums that it opened, so that it never opens two in one round.

Two sums of the same updates, under different weights, could be subtracted to show one update.
"""

from fl_chain.node.storage import Store, delete_before
from fl_chain.sharing.blobs import Blob

# What a forgotten round counts as having opened: no weights hash to this.
FORGOTTEN = b"\xff" * 32


class Journal:
    """Holds, for each recent round, the hash of the weights whose sum may be opened, and of the
    sealed measurements that may be judged. No round before `horizon` is ever opened, so those need
    no entry."""

    def __init__(self, store: Store[Blob]) -> None:
        self._store = store
        self.horizon = max((n for n, name in store.list_keys() if name == "horizon"), default=0)

    def pin(self, number: int, hash_: bytes, of: str = "weights") -> bytes:
        """Makes this the only hash `of` something in a round, unless it has one already, and gives
        the one that holds. That is on the disk before this returns."""
        if number < self.horizon:
            return FORGOTTEN
        if (key := (number, of)) not in self._store.list_keys():
            self._store.put(key, hash_)
        return bytes(self._store.get(key)[:])

    def forget_before(self, number: int) -> None:
        """Moves the horizon forward, never back, and deletes the entries behind it."""
        if number <= self.horizon:
            return
        self._store.put((number, "horizon"), b"")
        self.horizon = number
        delete_before(self._store, number)
