"""Opening a round, recording manifests, attesting and the seal."""

import pytest
from eth_account import Account

from tests.contracts.table import (
    ABORTED,
    ATTESTING,
    COMMITTED,
    FIRST_MODEL,
    ONE,
    OPENING,
    RECORDING,
    RELAY,
    RESOLVING,
    UPLOAD,
    reverts,
    skip,
)


def test_the_owner_or_an_edge_opens_a_round_on_a_published_model(table):
    contract = table.contract
    with reverts("NoModel"):
        contract.openRound(table.by(0))
    contract.publishModel(FIRST_MODEL, 100, {"from": table.owner})
    with reverts("NotAnEdge"):
        contract.openRound(table.anyone)
    transaction = contract.openRound({"from": table.owner})
    event = transaction.events["RoundOpened"]
    assert (event["round"], bytes(event["modelHash"])) == (1, FIRST_MODEL)
    assert event["uploadBy"] == transaction.timestamp + UPLOAD
    assert contract.phase() == RECORDING


def test_rounds_do_not_overlap_and_their_numbers_never_repeat(table):
    for phase in range(RECORDING, OPENING + 1):
        table.play_to(phase)
        with reverts(f"RoundInProgress: 1, {phase}"):
            table.contract.openRound(table.by(1))
    table.play_to(COMMITTED)
    assert table.open().events["RoundOpened"]["round"] == 2
    assert table.contract.getRound(1)["stage"] == COMMITTED


def test_a_batch_skips_what_cannot_count_and_records_the_rest(table):
    table.open()
    good = table.manifest(0, norm=3 * ONE)
    client, norm, manifest_hash, r, vs = table.manifest(1)
    batch = [
        (good, None),
        (table.manifest(0), "already recorded"),
        ((6, *good[1:]), "unknown client"),
        ((2**200, *good[1:]), "unknown client"),
        ((1, *good[1:]), "bad signature"),
        (table.manifest(1, norm=0), "norm out of range"),
        (table.manifest(1, norm=1000 * ONE), "norm out of range"),
        (table.manifest(1, signer=Account.create()), "bad signature"),
        (table.manifest(1, number=2), "bad signature"),
        (table.manifest(1, contract=table.rule.address), "bad signature"),
        (table.manifest(1, chain_id=1), "bad signature"),
        ((client, norm + 1, manifest_hash, r, vs), "bad signature"),
        ((client, norm, bytes(32), r, vs), "bad signature"),
        ((client, norm, manifest_hash, bytes(32), bytes(32)), "bad signature"),
        (table.manifest(2, norm=1000 * ONE - 1), None),
    ]
    events = table.contract.record(1, [entry for entry, _ in batch], table.anyone).events
    assert [event.get("reason") for event in map(dict, events)] == [why for _, why in batch]
    first = events["ManifestRecorded"][0]
    assert (first["client"], first["norm"], bytes(first["manifestHash"])) == good[:3]
    assert table.members(table.round["recorded"]) == [0, 2]


def test_recording_ends_early_only_when_everyone_is_recorded(table):
    table.open()
    table.record(range(5))
    assert table.contract.phase() == RECORDING
    with reverts(f"WrongPhase: {RECORDING}, {ATTESTING}"):
        table.attest(0)
    table.record([5])
    assert table.contract.phase() == ATTESTING


def test_a_late_or_misnumbered_batch_changes_nothing(table):
    table.open()
    table.record(range(4))
    ahead = table.contract.record(2, [table.manifest(4, number=2)], table.anyone)
    skip(UPLOAD + RELAY // 2)
    table.record([4])
    skip(RELAY)
    for transaction in (ahead, table.record([5])):
        assert transaction.events["ManifestSkipped"]["reason"] == "recording is closed"
    assert table.members(table.round["recorded"]) == [0, 1, 2, 3, 4]
    assert table.contract.getRound(2)["recorded"] == 0


def test_attesting_is_for_edges_once_and_of_these_records(table):
    table.play_to(ATTESTING)
    contract, records = table.contract, table.status["records"]
    with reverts("NotAnEdge"):
        contract.attest(1, records, 1, table.anyone)
    with reverts("WrongRound: 2, 1"):
        contract.attest(2, records, 1, table.by(0))
    with reverts("WrongHash"):
        contract.attest(1, bytes(32), 1, table.by(0))
    with reverts("NotRecorded: 64"):
        table.attest(0, [0, 6])
    event = table.attest(0, [0, 2]).events["UploadsAttested"]
    assert (event["edge"], event["uploads"]) == (0, 0b101)
    with reverts("AlreadyDone: 0"):
        table.attest(0)


def test_the_round_seals_as_soon_as_every_upload_has_enough_attestations(table):
    table.play_to(ATTESTING)
    table.attest(4)
    table.attest(2)
    table.attest(1, range(5))
    assert table.contract.phase() == ATTESTING
    assert not any(table.status["seal"])
    event = table.attest(0, [5]).events["RoundSealed"]
    assert list(event["cohort"]) == list(range(6))
    assert event["seal"] == table.status["seal"]
    assert table.contract.phase() == RESOLVING


def test_the_cohort_is_those_with_t_plus_e_plus_one_attestations(table):
    table.play_to(ATTESTING)
    for edge, clients in enumerate([range(6), range(6), [0, 1], [2], [1, 4]]):
        transaction = table.attest(edge, clients)
    assert list(transaction.events["RoundSealed"]["cohort"]) == [0, 1, 2, 4]


def test_attestations_do_not_carry_into_the_next_round(table):
    table.play_to(COMMITTED)
    table.play_to(ATTESTING)
    table.attest(0)
    table.attest(1)
    assert table.contract.phase() == ATTESTING


def test_anyone_seals_after_the_deadline_and_not_before(table):
    table.open()
    with reverts(f"NothingOverdue: {RECORDING}"):
        table.contract.advance(1, table.anyone)
    table.record()
    for edge in range(3):
        table.attest(edge, range(5))
    # Early recording must not shorten an honest upload's time to reach the edges.
    skip(UPLOAD + RELAY + RELAY // 2)
    with reverts(f"NothingOverdue: {ATTESTING}"):
        table.contract.advance(1, table.anyone)
    skip(RELAY)
    with reverts("WrongRound"):
        table.contract.advance(0, table.anyone)
    event = table.contract.advance(1, table.anyone).events["RoundSealed"]
    assert list(event["cohort"]) == list(range(5))


@pytest.mark.parametrize("present", [0, 3])
def test_too_small_a_cohort_aborts_the_round(table, present):
    table.open()
    table.record(range(present))
    skip(UPLOAD + RELAY + 1)
    for edge in range(3 if present else 1):
        transaction = table.attest(edge)
    assert transaction.events["RoundAborted"]["reason"] == "too few clients took part"
    assert table.contract.phase() == ABORTED
    assert table.open().events["RoundOpened"]["round"] == 2


def test_members_lists_any_set(table, rng):
    for size in (0, 1, 7, 100, 128):
        chosen = sorted(rng.permutation(128)[:size].tolist())
        assert table.members(sum(1 << member for member in chosen)) == chosen
