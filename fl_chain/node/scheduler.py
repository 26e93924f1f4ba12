"""Decides when an edge does work that any edge could do, and how it waits on a peer."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Protocol

logger = logging.getLogger(__name__)

# The others need one turn to give their shares and one to use them; then one may stand in.
TURNS = 3
_REMEMBERED_TASKS = 64


class Scheduler(Protocol):
    """A task is any hashable name for a piece of work; the first question about it starts its
    clock."""

    def exchange(self, name: Hashable, work: Callable[[], bool]) -> bool:
        """Sees that an exchange with a peer is under way. True if it has just made progress."""

    def may_begin(self, task: Hashable, wait: float) -> bool:
        """Whether a task that any edge may do has been left undone for `wait` seconds."""

    def must_stand_in(self, task: Hashable, wait: float) -> bool:
        """Whether a task that other edges should have done is still undone after `wait` seconds."""

    def sibling(self) -> "Scheduler":
        """Another scheduler for the same edge, whose tasks and exchanges are its own."""


class SequentialScheduler:
    """For edges that take turns in one thread, as in a simulation. None can hold up or race
    another, so it counts turns instead of seconds."""

    def __init__(self) -> None:
        self._turns = Counter[Hashable]()

    def exchange(self, name: Hashable, work: Callable[[], bool]) -> bool:
        return work()

    def may_begin(self, task: Hashable, wait: float) -> bool:
        return True

    def must_stand_in(self, task: Hashable, wait: float) -> bool:
        self._turns = Counter({task: self._turns[task] + 1})
        return self._turns[task] >= TURNS

    def sibling(self) -> "SequentialScheduler":
        return SequentialScheduler()


class ThreadedScheduler:
    """For a deployed edge. Each exchange has its own thread, so that a slow peer delays nothing
    else, and sets `wake` when it has made progress."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.wake = threading.Event()
        self._clock = clock
        self._threads: dict[Hashable, threading.Thread] = {}
        self._due_since: dict[Hashable, float] = {}

    def exchange(self, name: Hashable, work: Callable[[], bool]) -> bool:
        self._threads = {key: thread for key, thread in self._threads.items() if thread.is_alive()}
        if name not in self._threads:
            self._threads[name] = threading.Thread(target=self._run, args=[work], daemon=True)
            self._threads[name].start()
        return False

    def may_begin(self, task: Hashable, wait: float) -> bool:
        if task not in self._due_since:
            recent = dict(list(self._due_since.items())[-_REMEMBERED_TASKS:])
            self._due_since = {**recent, task: self._clock()}
        return self._clock() >= self._due_since[task] + wait

    def must_stand_in(self, task: Hashable, wait: float) -> bool:
        return self.may_begin(task, wait)

    def sibling(self) -> "ThreadedScheduler":
        other = ThreadedScheduler(self._clock)
        other.wake = self.wake
        return other

    def _run(self, work: Callable[[], bool]) -> None:
        try:
            if work():
                self.wake.set()
        except Exception as error:
            logger.warning("an exchange with a peer failed: %s", error)
