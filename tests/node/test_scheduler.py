import threading
from queue import SimpleQueue

import pytest

from fl_chain.node.scheduler import TURNS, SequentialScheduler, ThreadedScheduler

# Only a failing test waits this long.
PATIENCE = 30


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


class Work:
    """An exchange that lasts until the test ends it."""

    def __init__(self):
        self.threads, self._outcomes = SimpleQueue(), SimpleQueue()

    def __call__(self):
        self.threads.put(threading.current_thread())
        outcome = self._outcomes.get(timeout=PATIENCE)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def end(self, outcome):
        thread = self.threads.get(timeout=PATIENCE)
        self._outcomes.put(outcome)
        thread.join(PATIENCE)
        assert not thread.is_alive()
        return thread


@pytest.mark.parametrize("moved", [False, True])
def test_in_one_thread_an_exchange_is_made_at_once(moved):
    assert SequentialScheduler().exchange("peer", lambda: moved) is moved


def test_in_one_thread_any_edge_may_begin_at_once():
    assert SequentialScheduler().may_begin("resolve", 3600)


def test_in_one_thread_an_edge_stands_in_only_after_passing_its_turns():
    scheduler = SequentialScheduler()
    for task in ("post", "open", "post"):  # each new task starts the count again
        answers = [scheduler.must_stand_in(task, 0) for _ in range(TURNS + 1)]
        assert answers == [False] * (TURNS - 1) + [True, True]


@pytest.mark.parametrize("question", ["may_begin", "must_stand_in"])
def test_each_tasks_wait_runs_from_the_first_question_about_it(question):
    clock = Clock()
    is_due = getattr(ThreadedScheduler(clock), question)
    clock.now = 2000
    assert (is_due("first", 10), is_due("urgent", 0)) == (False, True)
    clock.now = 2009.5
    assert (is_due("first", 10), is_due("second", 10)) == (False, False)
    clock.now = 2010
    assert (is_due("first", 10), is_due("first", 11), is_due("second", 10)) == (True, False, False)
    clock.now = 2019.5
    assert (is_due("first", 10), is_due("second", 10)) == (True, True)


def test_only_recent_tasks_are_remembered():
    clock = Clock()
    scheduler = ThreadedScheduler(clock)
    for task in range(1000):
        scheduler.may_begin(task, 10)
    clock.now += 10
    assert all(scheduler.may_begin(task, 10) for task in range(950, 1000))
    assert not scheduler.may_begin(0, 10)


@pytest.mark.parametrize("moved", [False, True])
def test_an_exchange_wakes_the_edge_only_if_it_made_progress(moved):
    scheduler, work = ThreadedScheduler(), Work()
    assert (scheduler.exchange("peer", work), scheduler.wake.is_set()) == (False, False)
    assert work.end(moved).daemon, "a silent peer must not keep a stopped edge alive"
    assert scheduler.wake.is_set() == moved


def test_a_slow_peer_delays_no_other():
    scheduler, slow, quick = ThreadedScheduler(), Work(), Work()
    scheduler.exchange("slow", slow)
    scheduler.exchange("quick", quick)
    quick.end(True)
    assert scheduler.wake.is_set()
    slow.end(False)


def test_an_exchange_begins_again_only_when_it_has_ended():
    scheduler, work, meanwhile = ThreadedScheduler(), Work(), Work()
    scheduler.exchange("peer", work)
    scheduler.exchange("peer", meanwhile)
    first = work.end(False)
    scheduler.exchange("peer", work)
    assert work.end(False) is not first
    assert meanwhile.threads.empty()


def test_a_failed_exchange_is_logged_and_can_be_tried_again(caplog):
    scheduler, work = ThreadedScheduler(), Work()
    scheduler.exchange("peer", work)
    work.end(OSError("the line broke"))
    assert ("the line broke" in caplog.text, scheduler.wake.is_set()) == (True, False)
    scheduler.exchange("peer", work)
    work.end(True)
    assert scheduler.wake.is_set()
