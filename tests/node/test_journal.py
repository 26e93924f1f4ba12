import pytest

from fl_chain.node.journal import FORGOTTEN, Journal
from fl_chain.node.storage import DiskStore, Storage

FIRST, SECOND = b"\x01" * 32, b"\x02" * 32


@pytest.fixture
def start(tmp_path):
    """Each call is a start of the same edge."""
    return lambda: Journal(Storage.on_disk(tmp_path).journal)


def fail(*_):
    raise OSError("the disk failed")


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_rounds_first_weights_are_its_only_ones(start, on_disk):
    journal = start() if on_disk else Journal(Storage().journal)
    assert [journal.pin(5, weights) for weights in (FIRST, SECOND, FIRST)] == [FIRST] * 3
    assert [journal.pin(number, SECOND) for number in (4, 6, 5)] == [SECOND, SECOND, FIRST]


def test_a_restart_opens_no_second_sum(start):
    start().pin(5, FIRST)
    assert start().pin(5, SECOND) == FIRST


def test_weights_that_did_not_reach_the_disk_are_not_given(start, monkeypatch):
    journal = start()
    with monkeypatch.context() as patch:
        patch.setattr(DiskStore, "put", fail)
        with pytest.raises(OSError, match="disk failed"):
            journal.pin(5, FIRST)
    assert journal.pin(5, SECOND) == start().pin(5, FIRST) == SECOND


def test_a_damaged_entry_lets_no_weights_through(start, tmp_path):
    start().pin(5, FIRST)
    (tmp_path / "claims/5-weights").write_bytes(b"")
    assert start().pin(5, SECOND) not in (FIRST, SECOND)


def test_no_round_before_the_horizon_is_opened_even_after_a_restart(start):
    journal = start()
    assert journal.horizon == 0
    for number in (4, 5):
        journal.pin(number, FIRST)
    journal.forget_before(5)
    for each in (journal, start()):
        assert each.horizon == 5
        assert [each.pin(n, SECOND) for n in (3, 4, 5, 6)] == [FORGOTTEN, FORGOTTEN, FIRST, SECOND]


def test_the_horizon_never_moves_back(start):
    journal = start()
    journal.forget_before(10)
    for each in (journal, start()):
        each.forget_before(9)
        assert (each.horizon, start().horizon, each.pin(9, FIRST)) == (10, 10, FORGOTTEN)


def test_the_journal_does_not_grow_with_the_rounds(start, tmp_path):
    journal = start()
    for number in range(1, 13):
        journal.pin(number, FIRST)
        journal.forget_before(number - 1)
    journal.pin(2, FIRST)
    names = {path.name for path in (tmp_path / "claims").iterdir()}
    assert names == {"11-horizon", "11-weights", "12-weights"}


@pytest.mark.parametrize(("failing", "held"), [("put", FIRST), ("delete", FORGOTTEN)])
def test_a_crash_while_forgetting_frees_no_round(start, monkeypatch, failing, held):
    journal = start()
    journal.forget_before(9)
    journal.pin(9, FIRST)
    with monkeypatch.context() as patch:
        patch.setattr(DiskStore, failing, fail)
        with pytest.raises(OSError, match="disk failed"):
            journal.forget_before(10)
    assert journal.pin(9, SECOND) == start().pin(9, SECOND) == held
