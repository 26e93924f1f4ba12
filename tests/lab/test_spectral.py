"""What the default rule does, through its twin."""

import numpy as np
import pytest

from fl_chain.lab.catalogue import DEFENCES
from fl_chain.lab.defence import Context
from fl_chain.protocol import crowd_floor
from fl_chain.protocol.parameters import default_hostile


def judge(updates, hostile=6):
    return DEFENCES["spectral"](updates, Context(hostile))


def crowd(rng, count=20):
    return rng.standard_normal(2000) + rng.standard_normal((count, 2000))


def test_an_honest_crowd_is_seldom_flagged_and_gives_about_its_mean(rng):
    flags = 0
    for _ in range(100):
        updates = crowd(rng)
        result = judge(updates)
        flags += len(result.flagged)
        assert result.update @ updates.mean(axis=0) == pytest.approx(2100, rel=0.15)
    assert flags <= 0.02 * 100 * 20


def test_equal_updates_give_that_update(rng):
    update = rng.standard_normal(30)
    result = judge(np.tile(update, (20, 1)))
    assert (result.flagged, result.update) == ([], pytest.approx(update, abs=1e-5))


@pytest.mark.parametrize("factor", [-1, 5])
@pytest.mark.parametrize("count", [1, 6])
def test_flipped_and_long_updates_are_flagged_and_get_no_weight(rng, factor, count):
    updates = crowd(rng)
    updates[:count] *= factor
    result = judge(updates)
    assert result.flagged[:count] == list(range(count))
    assert not result.weight_fractions[:count].any()


def test_a_short_update_is_no_outlier_and_is_never_lengthened(rng):
    updates = crowd(rng)
    updates[:10] *= 1e-3
    result = judge(updates)
    assert result.flagged == []
    assert result.update == pytest.approx(updates.mean(axis=0), abs=0.05)


def test_sizes_weigh_but_none_counts_for_more_than_the_seventh_largest(rng):
    updates, sizes = crowd(rng), [2**32 - 1] * 6 + [200] * 7 + [100] * 7
    fractions = DEFENCES["spectral"](updates, Context(6, sizes=sizes)).weight_fractions
    assert fractions == pytest.approx(np.minimum(sizes, 200) / 3300, rel=0.1)


def test_a_long_update_is_no_outlier_where_its_size_explains_it(rng):
    updates, sizes = crowd(rng), [500] + [100] * 19
    updates[0] *= 5
    assert DEFENCES["spectral"](updates, Context(6, sizes=sizes)).flagged == []


@pytest.mark.parametrize("rule", ["spectral", "multi-krum"])
@pytest.mark.parametrize("honest", range(7, 15))
def test_no_declared_norm_becomes_the_step(rng, rule, honest):
    """However few honest clients there are, and though the attackers look the most typical."""
    updates = crowd(rng, honest + 6)
    updates[:6] = updates[6:].mean(axis=0) * 1e6 + crowd(rng, 6)
    step = np.linalg.norm(DEFENCES[rule](updates, Context(6)).update)
    assert step <= 2 * np.linalg.norm(updates[6:], axis=1).max()


def test_a_bloc_with_a_purpose_of_its_own_is_flagged_and_one_such_client_is_not(rng):
    updates, purpose = 3 * rng.standard_normal(2000) + crowd(rng), 2 * rng.standard_normal(2000)
    updates[0] += purpose
    alone = judge(updates)
    assert (alone.flagged, alone.weight_fractions[0]) == ([], pytest.approx(0.05, rel=0.05))
    updates[1:6] += purpose
    assert judge(updates).flagged == list(range(6))


@pytest.mark.parametrize("groups", [2, 4, 5])
def test_one_group_among_several_is_no_bloc(rng, groups):
    updates = np.repeat(3 * rng.standard_normal((groups, 2000)), 20 // groups, axis=0) + crowd(rng)
    assert judge(updates).flagged == []


def skewed(rng):
    """Ten interests, with two clients to each."""
    return np.tile(rng.standard_normal((10, 2000)), (2, 1)) + rng.standard_normal((20, 2000))


def test_skewed_honest_clients_are_not_flagged_and_copies_among_them_lose_most_weight(
    rng, monkeypatch
):
    updates = skewed(rng) * rng.uniform(0.5, 2, (20, 1))
    assert judge(updates).flagged == []
    updates[:6] = rng.standard_normal(2000)
    # The rule trusts only 8 clients here, too few to hide among, so the floor gives some back.
    assert judge(updates).weight_fractions[:6].sum() < 0.3 / 2
    monkeypatch.setattr(crowd_floor, "_cap_squares", lambda weights, _: list(weights))
    assert judge(updates).weight_fractions[:6].sum() < 0.3 / 3


def test_many_copies_are_flagged_though_their_norm_and_agreement_are_usual(rng):
    updates = rng.standard_normal((40, 2000))
    updates[:12] = updates[0]
    result = judge(updates, 12)
    assert len(set(result.flagged) & set(range(12))) >= 9
    assert result.weight_fractions[:12].sum() < 0.01


def test_private_noise_buys_no_more_than_its_share_among_skewed_clients(rng):
    updates = skewed(rng)
    updates[[0, 1, 2, 10, 11, 12]] = 2**0.5 * rng.standard_normal((6, 2000))
    assert judge(updates).weight_fractions[[0, 1, 2, 10, 11, 12]].sum() < 0.3


@pytest.mark.parametrize("clients", range(3, 13))
def test_small_federations_drop_sign_flippers_or_say_that_they_may_not(rng, clients):
    hostile = default_hostile(clients)
    for absent in range(clients - max(hostile + 3, 2 * hostile + 1) + 1):
        updates = crowd(rng, clients - absent)
        updates[:hostile] *= -1
        result = judge(updates, hostile)
        assert (result.filtering == "full") == (hostile > 0 and len(updates) >= 2 * hostile + 4)
        assert result.filtering != "full" or result.weight_fractions[:hostile].sum() < 0.01
