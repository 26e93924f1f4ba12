"""Each piece of assembly against `Plain.sol`, and the rules and the floor against their twins."""

from math import isqrt

import brownie
import pytest

from fl_chain.protocol.rules import RULES, Cohort, crowd_floor
from tests import plain
from tests.contracts.table import builtin
from tests.plain import P

EDGE_CASES = [0, 1, P - 1, P - 2, 2**60, 2**32]


def deploy(name):
    return getattr(brownie, name).deploy({"from": brownie.accounts[0]})


@pytest.fixture(scope="module")
def harness():
    return deploy("Harness")


@pytest.fixture(scope="module")
def reference():
    return deploy("Plain")


@pytest.fixture
def both(harness, reference):
    def call(function, *args):
        result = builtin(getattr(harness, function)(*args))
        assert result == builtin(getattr(reference, function)(*args))
        return result

    return call


def words(rng, count):
    return [
        int(rng.choice(EDGE_CASES) if rng.random() < 0.5 else rng.integers(P)) for _ in range(count)
    ]


@pytest.mark.parametrize("count", [1, 3, 4, 6])
def test_is_canonical_sees_a_bad_word_in_every_lane_and_none_beyond_the_end(both, rng, count):
    good = words(rng, count)
    assert both("isCanonical", plain.pack(good), plain.pack(good) + b"\xff" * 32)
    for place in range(count):
        for word in (P, P + 1, 2**63, 2**64 - 1):
            bad = plain.pack([*good[:place], word, *good[place + 1 :]])
            assert not both("isCanonical", bad, bad + bytes(32))


@pytest.mark.parametrize("vectors", [1, 3, 11])
def test_combine(both, rng, vectors):
    for count in range(1, 10):
        both(
            "combine", [plain.pack(words(rng, count)) for _ in range(vectors)], words(rng, vectors)
        )


def test_combine_at_its_extremes(both):
    assert both("combine", [plain.pack([P - 1] * 5)] * 64, [P - 1] * 64) == plain.pack([64] * 5)
    cancelling = [plain.pack([1] * 4), plain.pack([P - 1] * 4)]
    assert bytes(both("combine", cancelling, [1, 1])) == bytes(32)


@pytest.mark.parametrize("degree", [2, 4, 10])
def test_lagrange_finds_the_secrets_and_any_other_share(harness, rng, degree):
    secrets = plain.pack(words(rng, 7))
    shares = plain.shamir(rng, secrets, degree, 64)
    other, *edges = rng.permutation(64)[: degree + 2].tolist()
    given = [shares[edge] for edge in edges]
    assert bytes(harness.secrets(edges, given)) == secrets
    assert bytes(harness.sharesOf(edges, given, other)) == shares[other]


@pytest.mark.parametrize("count", [1, 2, 7])
def test_read_distances_and_keep(both, rng, count):
    values = plain.pack(words(rng, count * (count + 5) // 2))
    for client in range(count):
        both("readDistances", values, count, client)
    for kept in range(count + 1):
        both("keep", values, sorted(rng.permutation(count)[:kept].tolist()))


@pytest.mark.parametrize("length", [1, 2, 3, 8, 21])
def test_heap(both, rng, length):
    for spread in (3, 2**62):
        values = [value << 180 for value in rng.integers(spread, size=length).tolist()]
        for count in {0, 1, length // 2, length}:
            both("largest", values, count)
            both("largest", sorted(values), count)


def test_the_crowd_floor_equals_its_twin_and_a_search_for_the_greatest_cap(harness, rng):
    outcomes = set()
    for _ in range(60):
        hostile = int(rng.integers(4))
        bits = int(rng.choice([3, 14, 191]))
        count = hostile + 3 + int(rng.integers(5))
        proportions = [int(2 ** rng.uniform(-1, bits)) for _ in range(count)]
        met, capped, weights = harness.crowdFloor(proportions, hostile)
        expected = plain.floored(proportions, hostile)
        assert crowd_floor(proportions, hostile) == ((list(weights), capped) if met else None)
        assert (list(weights) if met else None) == expected
        assert not met or (plain.meets_floor(expected, hostile) and max(expected) <= 4096)
        outcomes.add((met, capped))
    assert outcomes == {(False, False), (True, False), (True, True)}


def random_cohort(rng, count, hostile, norm_bits):
    directions = plain.unit_directions(rng, count, int(rng.choice([1, 2, 12])))
    norms = [int(2 ** rng.uniform(*norm_bits)) - 1 for _ in range(count)]
    sizes = rng.integers(1, 2**32, count).tolist()
    return directions, Cohort(hostile, norms, sizes, plain.measurements_of(directions))


def judge(contract, cohort):
    arguments = (cohort.hostile, cohort.norms, cohort.sizes, cohort.measurements.pack())
    state, (weights, step, flags) = contract.judge(arguments, b"")
    assert not bytes(state)
    return list(weights), step, dict(map(tuple, flags))


@pytest.mark.parametrize("name", RULES)
def test_a_rule_equals_its_twin(rng, name):
    contract = deploy(RULES[name].contract)
    assert contract.name() == name
    for norm_bits in [(1, 96), (96, 96), (1, 1), (59, 61)] * 4:
        hostile = int(rng.integers(4))
        count = max(hostile + 3, contract.minClients(hostile)) + int(rng.integers(6))
        _, cohort = random_cohort(rng, count, hostile, norm_bits)
        twin = RULES[name].twin(cohort)
        assert judge(contract, cohort) == (twin.weights, twin.step, twin.flags)


def test_multi_krum_equals_plain_solidity_and_plain_integers(reference, rng):
    contract = deploy("MultiKrum")
    for norm_bits in [(1, 96), (96, 96), (59, 61)]:
        directions, cohort = random_cohort(rng, 11, 3, norm_bits)
        _, _, flags = judge(contract, cohort)
        assert sorted(flags) == plain.krum_outliers(directions, cohort.norms, 3)
        for position, score in flags.items():
            exact = reference.krumScore(cohort.measurements.pack(), cohort.norms, position, 3)
            assert score == isqrt(exact // 6) // plain.UNIT
