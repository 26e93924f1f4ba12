"""When an edge does work that need not be its own, or that waits on a peer."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable

logger = logging.getLogger(__name__)

# The others need one turn to give their shares and one to use them; then one may stand in.
TURNS = 3


class InTurn:
    """For edges that take turns in one thread: none can hold up, or race, another."""

    def __init__(self) -> None:
        self._passes = Counter[Hashable]()

    def errand(self, name: Hashable, work: Callable[[], bool]) -> bool:
        """Sees that `work` is under way. True if it has just made progress."""
        return work()

    def may_begin(self, chore: Hashable, wait: float) -> bool:
        """Whether a chore that any edge may do has been left undone for `wait` seconds."""
        return True

    def must_stand_in(self, duty: Hashable, wait: float) -> bool:
        """Whether others' duty is still undone after `wait` seconds; here, after `TURNS`."""
        self._passes = Counter({duty: self._passes[duty] + 1})
        return self._passes[duty] >= TURNS


class SideBySide(InTurn):
    """Each errand has its own thread, so that a slow peer delays nothing else."""

    def __init__(self) -> None:
        self.news = threading.Event()
        self._errands: dict[Hashable, threading.Thread] = {}
        self._due_since: dict[Hashable, float] = {}

    def errand(self, name: Hashable, work: Callable[[], bool]) -> bool:
        self._errands = {key: thread for key, thread in self._errands.items() if thread.is_alive()}
        if name not in self._errands:
            self._errands[name] = threading.Thread(target=self._run, args=[work], daemon=True)
            self._errands[name].start()
        return False

    def may_begin(self, chore: Hashable, wait: float) -> bool:
        if chore not in self._due_since:
            self._due_since = {**dict(list(self._due_since.items())[-64:]), chore: time.monotonic()}
        return time.monotonic() >= self._due_since[chore] + wait

    def must_stand_in(self, duty: Hashable, wait: float) -> bool:
        return self.may_begin(duty, wait)

    def _run(self, work: Callable[[], bool]) -> None:
        try:
            if work():
                self.news.set()
        except Exception as error:
            logger.warning("an exchange with a peer failed: %s", error)
