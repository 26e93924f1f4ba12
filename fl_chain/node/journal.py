"""An edge's durable memory of the sums that it opened."""

from fl_chain.node.shelves import Shelf
from fl_chain.sharing.blobs import Blob

# What a forgotten round counts as having opened: no weights hash to this.
FORGOTTEN = b"\xff" * 32


class Journal:
    """For each recent round, the hash of the weights whose sum was opened. No round before the
    horizon is ever opened, so those can be forgotten."""

    def __init__(self, shelf: Shelf[Blob]) -> None:
        self._shelf = shelf
        self.horizon = max((n for n, name in shelf.listed() if name == "horizon"), default=0)

    def claim(self, number: int, weights_hash: bytes) -> bytes:
        """The weights whose sum may be opened in this round: the first ever claimed. That is on
        the disk before this returns."""
        if number < self.horizon:
            return FORGOTTEN
        if (key := (number, "weights")) not in self._shelf.listed():
            self._shelf.keep(key, weights_hash)
        return bytes(self._shelf.get(key)[:])

    def forget_before(self, number: int) -> None:
        self._shelf.keep((number, "horizon"), b"")
        self.horizon = number
        for key in self._shelf.listed():
            if key[0] < number:
                self._shelf.drop(key)
