"""Votes for the next model, and the end of a round."""

from tests.contracts.table import (
    ABORTED,
    COMMITTED,
    FILTERING,
    FIRST_MODEL,
    NEXT_MODEL,
    OPENING,
    reverts,
    skip,
)

STALE = b"\x05" * 32


def test_e_plus_one_equal_votes_commit_a_model(table):
    table.play_to(OPENING)
    table.vote(4, b"\x66" * 32)
    event = table.vote(2).events["ModelVoted"]
    assert (event["edge"], bytes(event["modelHash"])) == (2, NEXT_MODEL)
    assert (bytes(table.contract.modelHash()), table.status["commits"]) == (FIRST_MODEL, 0)

    event = table.vote(0).events["ModelCommitted"]
    assert (event["round"], bytes(event["modelHash"])) == (1, NEXT_MODEL)
    status = table.status
    assert (bytes(status["modelHash"]), status["commits"]) == (NEXT_MODEL, 1)
    assert status["phase"] == COMMITTED
    with reverts("WrongPhase"):
        table.vote(1)


def test_a_vote_is_an_edges_own_once_and_of_these_weights(table):
    table.play_to(FILTERING)
    with reverts("WrongPhase"):
        table.vote(0)
    table.play_to(OPENING)
    with reverts("NotAnEdge"):
        table.contract.vote(1, table.status["weightsHash"], NEXT_MODEL, {"from": table.owner})
    with reverts("WrongHash"):
        table.contract.vote(1, STALE, NEXT_MODEL, table.by(0))
    with reverts("NoModel"):
        table.vote(0, bytes(32))
    table.vote(0)
    with reverts("AlreadyDone: 0"):
        table.vote(0)


def test_votes_do_not_carry_into_the_next_round(table):
    table.play_to(COMMITTED)
    table.play_to(OPENING)
    assert "ModelCommitted" not in table.vote(3).events


def test_no_deadline_aborts_a_round_whose_weights_are_fixed(table):
    table.play_to(OPENING)
    skip(10**7)
    with reverts(f"NothingOverdue: {OPENING}"):
        table.contract.advance(1, table.anyone)
    assert "ModelCommitted" in table.play_to(COMMITTED).events


def test_e_plus_one_stale_openings_abort_the_round(table):
    report = table.contract.reportStaleOpening
    table.play_to(FILTERING)
    with reverts("WrongPhase"):
        report(1, STALE, table.by(0))
    table.play_to(OPENING)
    with reverts("NotAnEdge"):
        report(1, STALE, table.anyone)
    with reverts("NotStale"):
        report(1, table.status["weightsHash"], table.by(0))
    assert list(report(1, STALE, table.by(0)).events.keys()) == ["StaleOpeningReported"]
    with reverts("AlreadyDone: 0"):
        report(1, STALE, table.by(0))
    with reverts("AlreadyDone: 0"):
        table.vote(0)
    assert "reorganisation" in report(1, STALE, table.by(1)).events["RoundAborted"]["reason"]
    assert table.contract.phase() == ABORTED
    assert bytes(table.contract.modelHash()) == FIRST_MODEL
