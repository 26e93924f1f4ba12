"""The privacy account: its arithmetic against Opacus's, its plan, and its file."""

import json
import stat

import pytest
from opacus.accountants import PRVAccountant, RDPAccountant
from opacus.accountants.utils import get_noise_multiplier

from fl_chain import InputError
from fl_chain.learning.privacy.account import Outlook, PrivacyAccount
from fl_chain.learning.sites import BudgetSpent

RATE, STEPS = 64 / 3000, 47


def test_the_account_agrees_with_opacus_when_the_batch_changes_and_rounds_abort():
    account, theirs = PrivacyAccount(None, 8, 1e-5), RDPAccountant()
    for left in [10, 9, 9, 9, *range(8, 0, -1)]:
        rate, steps = (RATE, STEPS) if left > 5 else (0.1, 10)
        noise = account.charge(rate, steps, Outlook(10, left))
        for _ in range(steps):
            theirs.step(noise_multiplier=noise, sample_rate=rate)
    assert account.spent == pytest.approx(theirs.get_epsilon(1e-5), rel=1e-9)
    assert 7.5 < account.spent <= 8
    tighter = PRVAccountant()
    tighter.history = theirs.history
    assert 0.8 * account.spent < tighter.get_epsilon(1e-5, eps_error=0.1) < account.spent


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize("epsilon", [1, 8])
def test_the_noise_is_what_opacus_picks_for_the_run_and_its_spare_round(epsilon):
    noise = PrivacyAccount(None, epsilon, 1e-5).charge(RATE, STEPS, Outlook(20, 20))
    expected = get_noise_multiplier(
        target_epsilon=epsilon, target_delta=1e-5, sample_rate=RATE, steps=21 * STEPS
    )
    assert noise == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("epsilon", [0.05, 8, 200])
def test_an_abort_in_the_last_round_is_paid_for_but_endless_ones_stop_the_client(epsilon):
    account = PrivacyAccount(None, epsilon, 1e-5)
    noises = [account.charge(RATE, STEPS, Outlook(20, left)) for left in [*range(20, 0, -1), 1]]
    assert noises[-1] > noises[0]
    with pytest.raises(BudgetSpent, match="privacy budget is spent"):
        [account.charge(RATE, STEPS, Outlook(20, 1)) for _ in range(4)]
    assert 0.9 * epsilon < account.spent <= epsilon


def test_a_client_that_is_seldom_drawn_needs_less_noise_and_luck_cannot_overspend():
    always, drawn = PrivacyAccount(None, 8, 1e-5), PrivacyAccount(None, 8, 1e-5)
    noise = drawn.charge(RATE, STEPS, Outlook(40, 40, 0.1))
    assert noise < 0.8 * always.charge(RATE, STEPS, Outlook(40, 40))
    with pytest.raises(BudgetSpent):
        [drawn.charge(RATE, STEPS, Outlook(40, left, 0.1)) for left in range(39, 0, -1)]
    assert drawn.rounds > 8  # twice the mean
    assert drawn.spent <= 8


def test_a_smaller_budget_or_delta_on_a_restart_forgives_nothing(tmp_path):
    path = tmp_path / "privacy.json"
    PrivacyAccount(path, 8, 1e-5).charge(RATE, STEPS, Outlook(1, 1))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for epsilon, delta in [(4, 1e-5), (8, 1e-9)]:
        with pytest.raises(BudgetSpent):
            PrivacyAccount(path, epsilon, delta).charge(RATE, STEPS, Outlook(100, 99))


def test_a_file_of_format_1_opens(tmp_path):
    (path := tmp_path / "privacy.json").write_text(
        '{"format": 1, "order": 3.5, "rounds": 2, "history": [[0.8, 0.02, 100]], "checksum": '
        '"8847c41c0e91027dd2a862a0763a721e25d70a1d49f97da4c64038b09570c4b0"}'
    )
    account = PrivacyAccount(path, 8, 1e-5)
    assert (account.rounds, account.history) == (2, [(0.8, 0.02, 100)])


def test_no_damage_to_the_file_passes_for_a_smaller_account(tmp_path):
    path = tmp_path / "privacy.json"
    PrivacyAccount(path, 8, 1e-5).charge(RATE, STEPS, Outlook(20, 20))
    good = path.read_bytes()
    cut = [good[:length] for length in range(len(good))]
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    emptied = json.dumps(json.loads(good) | {"history": []}).encode()
    for bad in [*cut, *flipped, emptied, b"[]", b"7"]:
        path.write_bytes(bad)
        try:
            account = PrivacyAccount(path, 8, 1e-5)
        except InputError:
            continue
        assert account.history[0][1:] == (RATE, STEPS)  # a digit beyond a float's precision
        assert json.loads(bad) == json.loads(good)
    path.write_text('{"format": 2}')
    with pytest.raises(InputError, match="upgrade fl-chain"):
        PrivacyAccount(path, 8, 1e-5)
