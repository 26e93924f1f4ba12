"""Posting shares, reconstructing them, and naming an edge that lied."""

import brownie
import pytest

from tests import plain
from tests.contracts.table import (
    ABORTED,
    ATTESTING,
    COMMITTED,
    FILTERING,
    OPENING,
    RESOLVE,
    RESOLVING,
    Table,
    builtin,
    reverts,
    skip,
)


def off_by_one(shares):
    return shares[:-8] + plain.pack([(int.from_bytes(shares[-8:], "big") + 1) % plain.P])


def test_a_post_is_an_edges_own_once_and_of_this_seal(table):
    table.play_to(ATTESTING)
    table.deal()
    with reverts(f"WrongPhase: {ATTESTING}, {RESOLVING}"):
        table.post(0)
    table.play_to(RESOLVING)
    with reverts("NotAnEdge"):
        table.contract.post(1, table.status["seal"], table.shares[0], table.anyone)
    with reverts("WrongHash"):
        table.contract.post(1, bytes(32), table.shares[0], table.by(0))
    event = table.post(3).events["SharesPosted"]
    assert (event["edge"], bytes(event["shares"])) == (3, table.shares[3])
    with reverts("AlreadyDone: 3"):
        table.post(3)


def test_a_malformed_post_never_counts(table):
    table.play_to(RESOLVING)
    shares = table.shares[0]
    with reverts(f"WrongLength: {len(shares) - 8}, {len(shares)}"):
        table.post(0, shares[:-8])
    with reverts("WrongLength"):
        table.post(0, shares + bytes(8))
    for bad in (plain.pack([plain.P]) + shares[8:], shares[:-8] + b"\xff" * 8):
        with reverts("WordOutsideField"):
            table.post(0, bad)
    assert table.round["posted"] == 0


def test_any_agreeing_edges_in_any_order_reconstruct_the_measurements(table):
    table.play_to(RESOLVING)
    for edge in (4, 0, 3, 1):
        table.post(edge)
    event = table.resolve([4, 0, 3], [1]).events["DistancesReconstructed"]
    assert bytes(event["measurements"]) == table.packed
    assert table.contract.phase() == FILTERING
    with reverts("WrongPhase"):
        table.resolve([4, 0, 3], [1])


def test_resolving_needs_2t_plus_1_plus_e_distinct_posts_that_agree(table):
    table.play_to(RESOLVING)
    honest = table.shares[2]
    table.shares[2] = off_by_one(honest)
    for edge in range(4):
        table.post(edge)
    for error, edges, witnesses in [
        ("SharesDisagree: 3", [0, 1, 2], [3]),
        ("SharesDisagree: 2", [0, 1, 3], [2]),
        ("RepeatedEdge: 1", [0, 1, 2], [1]),
        ("RepeatedEdge: 0", [0, 0, 2], [3]),
        ("NotPosted: 4", [0, 1, 3], [4]),
        ("NotPosted: 4", [0, 1, 4], [3]),
        ("WrongEdgeCount: 3, 0", [0, 1, 2], []),
        ("WrongEdgeCount: 2, 1", [0, 1], [3]),
    ]:
        with reverts(error):
            table.resolve(edges, witnesses)
    chunk, edges, shares, witnesses = table.agreement()
    with reverts("WrongEdgeCount"):
        table.contract.resolve(1, (chunk, edges, shares[:2], witnesses), table.anyone)
    with reverts("WrongHash"):
        table.contract.resolve(1, (chunk, edges, [*shares[:2], honest], witnesses), table.anyone)
    with reverts("NotPosted: 0"):
        table.resolve(chunk=1)
    table.post(4)
    assert "DistancesReconstructed" in table.resolve([0, 1, 3], [4]).events


def test_a_wrong_post_names_its_edge_even_rounds_later(table):
    table.play_to(RESOLVING)
    table.post(4, off_by_one(table.shares[4]))
    agreement = table.agreement()
    table.play_to(COMMITTED)
    table.play_to(RESOLVING)
    event = table.contract.challenge(1, agreement, 4, table.anyone).events["EdgeNamed"]
    assert (event["round"], event["edge"], event["account"]) == (1, 4, table.edges[4])
    assert table.members(table.contract.getRound(1)["named"]) == [4]
    with reverts("AlreadyDone: 4"):
        table.contract.challenge(1, agreement, 4, table.anyone)


def test_an_honest_or_silent_edge_cannot_be_named(table):
    table.play_to(RESOLVING)
    table.shares[0] = off_by_one(table.shares[0])
    for edge in range(4):
        table.post(edge)
    with reverts("SharesDisagree"):
        table.contract.challenge(1, table.agreement([0, 1, 2], [3]), 3, table.anyone)
    with reverts("RepeatedEdge"):
        table.contract.challenge(1, table.agreement([0, 1, 2], [0]), 3, table.anyone)
    table.post(4)
    for edge in (1, 4):
        with reverts(f"SharesAgree: {edge}"):
            table.contract.challenge(1, table.agreement([1, 2, 3], [4]), edge, table.anyone)
    with reverts("NotPosted: 5"):
        table.contract.challenge(1, table.agreement([1, 2, 3], [4]), 5, table.anyone)


def test_long_posts_resolve_and_are_challenged_a_chunk_at_a_time(rng):
    table = Table(rng, brownie.Mean, clients=68, edges=8, t=3, e=0)
    table.play_to(RESOLVING)
    assert table.contract.CHUNK_BYTES() < len(table.packed) <= 2 * table.contract.CHUNK_BYTES()
    for edge in range(7):
        table.post(edge)
    table.post(7, off_by_one(table.shares[7]))

    last = table.resolve(chunk=1)
    assert table.contract.phase() == RESOLVING
    with reverts("ChunkAlreadyResolved: 1"):
        table.resolve(chunk=1)
    first = table.resolve(chunk=0)
    assert len(first.input) // 2 < 128 * 1024 - 200
    parts = [bytes(t.events["DistancesReconstructed"]["measurements"]) for t in (first, last)]
    assert b"".join(parts) == table.packed

    with reverts("SharesAgree"):
        table.contract.challenge(1, table.agreement(chunk=0), 7, table.anyone)
    assert (
        "EdgeNamed" in table.contract.challenge(1, table.agreement(chunk=1), 7, table.anyone).events
    )
    with reverts("WrongHash"):
        table.filter(measurements=off_by_one(table.packed))
    table.filter()
    assert table.contract.phase() == OPENING


@pytest.mark.parametrize("phase", [RESOLVING, FILTERING])
def test_anyone_aborts_a_round_that_fixes_no_weights_in_time(table, phase):
    table.play_to(phase)
    skip(RESOLVE - 100)
    with reverts(f"NothingOverdue: {phase}"):
        table.contract.advance(1, table.anyone)
    skip(101)
    assert "deadline" in table.contract.advance(1, table.anyone).events["RoundAborted"]["reason"]
    assert table.contract.phase() == ABORTED


def test_unpack_reads_a_clients_row(table):
    table.measurements.validity[4, 1] = 9
    packed, expected = table.measurements.pack(), plain.squared_distances(table.directions)
    for position in range(6):
        norm = int(table.measurements.squared_norms[position])
        row = builtin(table.contract.unpack(packed, 6, position))
        assert row == [norm, position != 4, expected[position]]
    with reverts("WrongLength"):
        table.contract.unpack.transact(packed, 5, 0, table.anyone)
