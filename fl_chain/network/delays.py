"""Remembers which edges are slow, so that a party asks them last."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fl_chain.protocol.parameters import Address

# A delay counts for this many times its own length, and at least for these seconds.
_REMEMBERED_TIMES, _REMEMBERED_SECONDS = 10, 300


class Delays:
    """Times a party's requests to each edge. Any thread may call it.

    A request counts while it is still under way, and long after its end. Quick answers meanwhile do
    not make up for it, or an edge could clear its name between two stalls.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._under_way: list[tuple[Address, float]] = []
        # For each edge and count of whole seconds, until when a delay of that length counts.
        self._until: dict[Address, dict[int, float]] = {}

    @contextmanager
    def timing(self, edge: Address) -> Iterator[None]:
        """Times the one request that the block makes."""
        with self._lock:
            self._under_way.append((edge, start := time.monotonic()))
        try:
            yield
        finally:
            with self._lock:
                self._under_way.remove((edge, start))
                now = time.monotonic()
                seconds = int(now - start)
                until = now + max(_REMEMBERED_TIMES * seconds, _REMEMBERED_SECONDS)
                self._until[edge] = self._counting(edge, now) | {seconds: until}

    def of(self, edge: Address) -> int:
        """The edge's longest delay that still counts, in whole seconds."""
        with self._lock:
            now = time.monotonic()
            running = [int(now - start) for other, start in self._under_way if other == edge]
            return max([0, *running, *self._counting(edge, now)])

    def _counting(self, edge: Address, now: float) -> dict[int, float]:
        return {delay: until for delay, until in self._until.get(edge, {}).items() if now < until}
