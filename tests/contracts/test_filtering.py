"""Rejecting clients, running the rule and fixing the weights."""

import brownie
import pytest

from fl_chain.protocol.weighing import filtering_of
from tests import plain
from tests.contracts.table import (
    ABORTED,
    ATTESTING,
    COMMITTED,
    FILTERING,
    ONE,
    OPENING,
    RESOLVE,
    RESOLVING,
    Table,
    builtin,
    reverts,
    skip,
)

SHORTEST, LONGEST = (2**23 - 2**16) ** 2, 2**46


@pytest.fixture
def scripted(rng):
    return Table(rng, brownie.ScriptedRule)


def run_script(table, weights, step=ONE, flags=()):
    table.rule.script((weights, step, flags), table.anyone)
    table.play_to(FILTERING)
    table.filter()
    table.filter(b".")
    return table.filter(b"..")


def test_only_the_reconstructed_measurements_are_filtered(table):
    table.play_to(RESOLVING)
    with reverts("WrongPhase"):
        table.filter()
    table.play_to(FILTERING)
    with reverts("WrongHash"):
        table.filter(measurements=table.shares[0])
    with reverts("WrongLength"):
        table.filter(measurements=b"")
    with reverts("WrongHash"):
        table.filter(b"a state of my own")


def test_only_the_recorded_norms_are_filtered(table):
    table.play_to(FILTERING)
    (client, norm, manifest), *rest = table.records
    for records in (
        [(client, norm + 1, manifest), *rest],
        rest,
        [*rest, (client, norm, manifest)],
        [],
    ):
        with reverts("WrongHash"):
            table.filter(records=records)
    assert "WeightsFixed" in table.filter().events


def test_an_outlier_is_flagged_with_its_score_and_gets_no_weight(table):
    table.norms[2] = 500 * ONE
    events = table.play_to(OPENING).events
    flag, fixed = events["ClientFlagged"], events["WeightsFixed"]
    assert (len(flag), flag["client"], flag["account"]) == (1, 2, table.clients[2].address)
    assert flag["score"] / ONE == pytest.approx(500, abs=1)
    assert list(fixed["weights"]) == [4096, 4096, 0, 4096, 4096, 4096]
    assert (fixed["step"], fixed["capped"]) == (ONE, False)
    assert fixed["weightsHash"] == table.status["weightsHash"]


@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [
        (0, 1, "wrap-around proof failed"),
        (1, plain.P - 1, "wrap-around proof failed"),
        (None, SHORTEST - 1, "direction too short"),
        (None, LONGEST + 1, "direction too long"),
        (None, SHORTEST, None),
        (None, LONGEST, None),
    ],
)
def test_a_client_is_rejected_unless_its_proof_and_length_hold(rng, column, value, reason):
    table = Table(rng, brownie.Mean)
    if column is None:
        table.measurements.squared_norms[3] = value
    else:
        table.measurements.validity[3, column] = value
    events = table.play_to(OPENING).events
    rejections = [(e["client"], e["reason"]) for e in events if e.name == "ClientRejected"]
    assert rejections == ([(3, reason)] if reason else [])
    assert (events["WeightsFixed"]["weights"][3] == 0) == bool(reason)
    assert (3 not in table.measurements.accepted()) == bool(reason)


def test_absent_and_rejected_clients_leave_the_others_their_own_indices(rng):
    table = Table(rng, brownie.MultiKrum, clients=8)
    table.norms = [(10 + client) * ONE for client in range(8)]
    table.norms[6] = 900 * ONE
    cohort = [0, 2, 3, 4, 5, 6, 7]
    table.measurements = table.measurements.keep(cohort)
    table.measurements.validity[2] = 1
    table.measurements.squared_distances[2] = table.measurements.squared_distances[:, 2] = 0
    table.play_to(ATTESTING)
    for edge in range(5):
        table.attest(edge, cohort)
    table.deal()
    events = table.play_to(OPENING).events
    assert (events["ClientRejected"]["client"], events["ClientFlagged"]["client"]) == (3, 6)
    assert list(events["WeightsFixed"]["weights"]) == plain.floored(
        [norm * ONE for norm in (10, 0, 12, 0, 14, 15, 0, 17)], 1
    )


@pytest.mark.parametrize(
    ("rule", "accepted", "phase"),
    [
        ("Mean", 6, OPENING),
        ("Mean", 5, ABORTED),
        ("MultiKrum", 7, OPENING),
        ("MultiKrum", 6, ABORTED),
    ],
)
def test_a_rule_needs_f_plus_3_accepted_clients_and_a_robust_one_2f_plus_1(
    rng, rule, accepted, phase
):
    table = Table(rng, getattr(brownie, rule), clients=10, f=3)
    table.measurements.validity[accepted:] = 1
    events = table.play_to(OPENING).events
    assert table.contract.phase() == phase
    assert len(events["ClientRejected"]) == 10 - accepted
    assert ("WeightsFixed" in events) == (phase == OPENING)


def test_mean_uses_the_registered_sizes_and_the_floor_binds_it(rng):
    table = Table(rng, brownie.Mean, sizes=[1, 1, 1, 1, 1, 1000])
    fixed = table.play_to(OPENING).events["WeightsFixed"]
    assert list(fixed["weights"]) == [2896] * 5 + [4095]  # 4·2896² ≥ 2·4095², but not 2·4096²
    assert (fixed["step"], fixed["capped"]) == (ONE, True)


def test_a_rule_resumes_only_from_its_own_state_and_rejections_are_logged_once(scripted):
    scripted.measurements.validity[0] = 1
    scripted.play_to(FILTERING)
    first = scripted.filter().events
    assert (bytes(first["FilterPaused"]["state"]), first["ClientRejected"]["client"]) == (b".", 0)
    for state in (b"", b".."):
        with reverts("WrongHash"):
            scripted.filter(state)
    assert list(scripted.filter(b".").events.keys()) == ["FilterPaused"]
    assert list(scripted.filter(b"..").events.keys()) == ["FilteringWeakened", "WeightsFixed"]


def test_a_paused_rule_starts_afresh_in_the_next_round(scripted):
    scripted.play_to(FILTERING)
    scripted.filter()
    skip(RESOLVE + 1)
    scripted.contract.advance(1, scripted.anyone)
    scripted.play_to(FILTERING)
    assert "FilterPaused" in scripted.filter().events


def test_no_rule_can_open_a_sum_of_too_few(scripted):
    events = run_script(scripted, [5, 5, 5, 0, 0, 0]).events
    assert "hide one another" in events["RoundAborted"]["reason"]
    assert not any(scripted.status["weightsHash"])


@pytest.mark.parametrize(
    ("weights", "step"), [([1] * 5, ONE), ([1] * 5 + [2**192], ONE), ([1] * 6, 2**96)]
)
def test_a_malformed_verdict_is_refused(scripted, weights, step):
    with reverts("BadVerdict"):
        run_script(scripted, weights, step)


def test_a_clients_record_counts_its_flags_and_rejections(table):
    table.norms[2] = 500 * ONE
    table.measurements.validity[4] = 1
    for _ in range(2):
        table.play_to(COMMITTED)
    records = [client[2:4] for client in builtin(table.roster.members(0, 100))]
    assert records == [[0, 0], [0, 0], [2, 0], [0, 0], [0, 2], [0, 0]]


@pytest.mark.parametrize(
    ("clients", "f", "reported"), [(6, 1, []), (5, 1, ["degraded"]), (6, 0, ["off"])]
)
def test_a_round_reports_when_filtering_is_weak(rng, clients, f, reported):
    table = Table(rng, brownie.Spectral, clients=clients, f=f)
    events = table.play_to(OPENING).events
    assert [e["filtering"] for e in events if e.name == "FilteringWeakened"] == reported
    assert [filtering_of(clients, f)] == (reported or ["full"])
