"""Spaces out work that another party could otherwise have an edge repeat without end."""

import time
from collections.abc import Hashable

_DOUBLINGS = 4


class Backoff:
    """Counts the tries of each piece of work, which is known by any hashable key.

    The first `free` tries may follow one another at once. Then the wait doubles with each, from a
    sixteenth of `longest` seconds up to that. So no work is put off for good. Threads may share it
    as long as they do not share a key.
    """

    def __init__(self, free: int, longest: float) -> None:
        self._free, self._longest = free, longest
        self._tries: dict[Hashable, tuple[float, float]] = {}

    def wait(self, key: Hashable) -> float:
        """The seconds until the next try is due; 0 if it is due now."""
        tries, last = self._tries.get(key, (0, 0))
        if tries < self._free:
            return 0
        pause = self._longest * 2.0 ** min(tries - self._free - _DOUBLINGS, 0)
        return float(max(last + pause - time.monotonic(), 0))

    def count(self, key: Hashable, tries: float = 1) -> None:
        """Notes a try, or a part of one."""
        self._tries[key] = self._tries.get(key, (0, 0))[0] + tries, time.monotonic()
