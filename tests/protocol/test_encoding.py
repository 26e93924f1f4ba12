import numpy as np
import pytest

from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.protocol.encoding import ONE, UNIT, encode
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.parameters import Thresholds
from tests import plain


@pytest.mark.parametrize("norm", [1e-11, 1e-6, 1, 20, 1e6, 9e8])
@pytest.mark.parametrize("dimension", [1, 5000])
def test_nothing_is_clipped_at_any_scale(rng, norm, dimension):
    update = rng.standard_normal(dimension) ** 5
    update *= norm / np.linalg.norm(update)
    encoded = encode(update)
    assert encoded.norm / ONE == pytest.approx(norm, rel=1e-6)
    assert np.abs(encoded.direction * norm / UNIT - update).max() <= 0.501 * norm / UNIT
    assert plain.measurements_of([encoded.direction]).accepted() == [0]


def test_half_precision_does_not_overflow_its_norm():
    assert encode(np.full(4, 60_000, np.float16)).norm == pytest.approx(120_000 * ONE)


@pytest.mark.parametrize(
    ("cause", "update"),
    [
        ("is zero", [0, 0]),
        ("not finite", [1, np.nan]),
        ("not finite", [np.inf, 1]),
        ("outside the range", [1e9, 0]),
        ("outside the range", [1e300, 1e300]),
        ("outside the range", [1e-13, 0]),
        ("outside the range", [1e-300, 0]),
    ],
)
def test_an_unusable_update_says_why(cause, update):
    with pytest.raises(UnusableUpdate, match=cause):
        encode(np.array(update, np.float64))


def test_measurements_pack_in_rows_and_unpack_again(rng):
    measurements = plain.measurements_of(plain.unit_directions(rng, 3))
    measurements.validity[:] = [[1, 2], [3, 4], [5, 6]]
    n, d = measurements.squared_norms, measurements.squared_distances
    measurements.course[:] = [7, plain.P - 8, 9, 3 * 2**16 + 2]
    assert (measurements.headings, measurements.momentum) == ([7, -8, 9], (2, 3))
    packed, rows = measurements.pack(), measurements.pack_rows()
    assert rows == plain.pack([n[0], 1, 2, n[1], 3, 4, d[1, 0], n[2], 5, 6, d[2, 0], d[2, 1]])
    assert packed == rows + plain.pack(measurements.course)
    assert Measurements.unpack(rows).pack() == rows  # as version 1 has them
    assert Measurements.unpack(packed).squared_distances.tolist() == d.tolist()
    assert Measurements.unpack(packed).pack() == packed
    with pytest.raises(InputError, match="not the measurements"):
        Measurements.unpack(packed[:-8])


def test_the_default_number_of_hostile_clients():
    defaults = {m: Thresholds.of(m).hostile for m in (3, 5, 6, 7, 8, 10, 20, 100)}
    assert defaults == {3: 0, 5: 1, 6: 1, 7: 1, 8: 2, 10: 3, 20: 6, 100: 30}


@pytest.mark.parametrize(
    ("cause", "counts"),
    [
        ("from 3 to 100", {"clients": 2}),
        ("from 3 to 100", {"clients": 10**9}),
        ("whole numbers", {"clients": 7.5}),
        ("from 0 to 6", {"hostile": 7}),
        ("from 0 to 1", {"clients": 6, "hostile": 2}),
        ("nothing is private", {"colluding": 0}),
        ("faulty_edges must be", {"edges": 9, "faulty": 2}),
        ("at least 9 edges", {"colluding": 2}),
        ("at most 64", {"edges": 10**9}),
        ("528 seeds", {"edges": 33, "colluding": 2}),
    ],
)
def test_unsafe_counts_are_refused_with_the_cause(cause, counts):
    with pytest.raises(InputError, match=cause):
        Thresholds.of(**{"clients": 20} | counts)
