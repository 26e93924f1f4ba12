"""Each piece of assembly against `Plain.sol`, and the crowd floor against its twin."""

import math

import brownie
import numpy as np
import pytest

from fl_chain.chain.state import seats_in
from fl_chain.protocol.cosines import Cosines
from fl_chain.protocol.crowd_floor import crowd_floor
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
def test_selection(both, rng, length):
    for spread in (3, 2**62):
        values = [value << 180 for value in rng.integers(spread, size=length).tolist()]
        for count in {0, 1, length // 2, length}:
            both("largest", values, count)
            both("largest", sorted(values), count)


@pytest.mark.parametrize("count", [3, 7, 8, 15])
def test_the_arithmetic_on_cosines(both, rng, count):
    directions = plain.unit_directions(rng, count, int(rng.choice([1, 2, 12])))
    rows, weights = (
        plain.measurements_of(directions).pack_rows(),
        rng.integers(1, 4, count).tolist(),
    )
    for mix in (rng.integers(-(2**14), 2**14, count).tolist(), [2**14] * count, [-(2**14)] * count):
        for span in ((0, count), (1, 2), (1, count)):
            products, nearness = both("cosinesTimes", rows, mix, span)
        both("centre", products, weights, sum(weights))
        both("scale", products, mix, 2**20 + 1)
        both("positiveDot", mix, weights)
        both("pivot", nearness, weights)
    assert both("copy", nearness) == nearness


def test_a_hundred_cosines_at_their_extremes_stay_in_their_lanes(harness):
    signs = np.resize([1, -1], 100)
    measurements = plain.measurements_of(2**23 * signs[:, None])
    for mix in ((2**14 * signs).tolist(), (-(2**14) * signs).tolist()):
        products, _ = builtin(harness.cosinesTimes(measurements.pack_rows(), mix, (0, 100)))
        assert products == Cosines.of(measurements).times(mix)


def test_the_crowd_floor_equals_its_twin_and_a_search_for_the_greatest_cap(harness, rng):
    outcomes = set()
    for _ in range(80):
        hostile = int(rng.integers(4))
        bits = int(rng.choice([3, 14, 191]))
        count = hostile + 3 + int(rng.integers(5))
        least = rng.choice([-1, -1, -1, bits - 1])
        proportions = [int(2 ** rng.uniform(least, bits)) for _ in range(count)]
        met, capped, weights = harness.crowdFloor(proportions, hostile)
        capped = list(seats_in(capped))
        expected = plain.floored(proportions, hostile)
        assert crowd_floor(proportions, hostile) == ((list(weights), capped) if met else None)
        assert (list(weights) if met else None) == expected
        assert not met or (plain.meets_floor(expected, hostile) and max(expected) <= 4096)
        outcomes.add((met, bool(capped)))
    assert outcomes == {(False, False), (True, False), (True, True)}


def floor_of(harness, proportions, hostile):
    """The contract's weights, and the positions that it capped. They must be its twin's."""
    met, capped, weights = builtin(harness.crowdFloor(proportions, hostile))
    capped = list(seats_in(capped))
    assert met
    assert crowd_floor(proportions, hostile) == (weights, capped)
    assert plain.meets_floor(weights, hostile)
    assert max(weights) <= 4096
    return weights, capped


@pytest.mark.parametrize("bits", [119, 120, 121, 124, 125, 128, 129, 192])
def test_no_square_overflows_in_the_crowd_floor(harness, rng, bits):
    """A square of 2¹²⁸ wraps to zero, and a hundred of 2¹²⁵ overflow their sum."""
    top = 2**bits - 1
    for hostile, proportions in [
        (33, [top] * 100),
        (0, [top] + [1] * 99),
        (1, [2 ** (bits - 1)] * 3 + [2**119 + 12345] * 97),
        (1, [top] * 3 + [1]),
        (33, [top] * 34 + [top // 6] * 66),
        (33, [top * int(share) >> 40 for share in 2 ** rng.uniform(30, 40, 100)]),
    ]:
        assert floor_of(harness, proportions, hostile)[0] == plain.floored(proportions, hostile)


def test_one_large_weight_cannot_hide_among_many_small_ones(harness):
    weights, capped = floor_of(harness, [4096] + [630] * 13, 0)
    assert capped
    assert weights == plain.floored([4096] + [630] * 13, 0)
    assert weights[0] / math.hypot(*weights) < 0.58


def test_equal_weights_pass_the_crowd_floor_at_every_count(harness):
    for count in range(3, 101):
        assert floor_of(harness, [count] * count, count - 3) == ([4096] * count, [])


@pytest.mark.parametrize("length", [8, 32, 40])
def test_a_word_is_read_from_its_own_chunk_alone(both, rng, length):
    values = rng.bytes(length)
    for start in (0, 64):
        for offset in range(0, 128, 8):
            both("wordAt", values, start, offset)


def test_selection_finds_a_rank(harness, rng):
    values = rng.integers(9, size=12).tolist()
    assert [harness.smallest(values, rank) for rank in range(12)] == sorted(values)


@pytest.mark.parametrize("start", range(1, 8))
def test_a_countdown_finishes_a_seat_after_so_many_steps_and_keeps_it_finished(harness, rng, start):
    counted = rng.random((16, 127)) < rng.random(127)

    def bitmaps(rows):
        return [sum(1 << seat for seat, member in enumerate(row) if member) for row in rows]

    harness.countDown(start, bitmaps(counted[:5]), {"from": brownie.accounts[0]})
    finished = harness.countDown.call(start, bitmaps(counted))
    assert builtin(finished) == bitmaps(counted.cumsum(axis=0) >= start)


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 200])
def test_raw_bytes_arrive_as_they_were_sent(both, harness, rng, length):
    answers = [rng.bytes(length), rng.bytes(70)]
    assert both("read", harness, *map(harness.reply.encode_input, answers)) == answers
