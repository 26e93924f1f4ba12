"""The agreed scales: near the pooled ones, bounded under attack, and silent on any one site."""

from dataclasses import replace

import numpy as np
import pytest

from fl_chain.tallies.form import LARGEST, Answer
from tests.tallies.sites import random_answer, statistics, survey

ROWS = (4000, 900, 300, 120, 60, 40)
KINDS = {
    "age": lambda rng, n: rng.normal(60 + rng.normal(0, 3), 15, n),
    "year": lambda rng, n: rng.integers(2010, 2021, n).astype(float),
    "unix time": lambda rng, n: rng.normal(1.7e9, 1e4, n),
    "centred": lambda rng, n: rng.normal(0, 1, n),
    "tiny": lambda rng, n: rng.normal(-3e-9, 1e-9, n),
    "skewed": lambda rng, n: rng.lognormal(3, 0.8, n),
    "yes or no": lambda rng, n: (rng.random(n) < 0.2).astype(float),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_scales_are_those_of_the_sites_rows_with_each_site_counting_alike(kind):
    rng = np.random.default_rng(0)
    columns = [KINDS[kind](rng, rows) for rows in ROWS]
    (found,) = survey([statistics(column) for column in columns])[0].columns
    mean = np.mean([column.mean() for column in columns])
    deviation = np.sqrt(np.mean([((column - mean) ** 2).mean() for column in columns]))
    assert abs(found.mean - mean) < 0.01 * deviation
    assert found.scale == pytest.approx(deviation, rel=0.01)


def test_class_counts_are_exact_and_gaps_are_any_sites():
    rng = np.random.default_rng(1)
    columns = [[rng.normal(size=rows), rng.normal(size=rows)] for rows in ROWS]
    columns[4][1][7] = np.nan
    sites = [statistics(*c, class_counts=(len(c[0]) - n, n)) for n, c in enumerate(columns)]
    agreed, _ = survey(sites)
    assert agreed.class_counts == [sum(ROWS) - 15, 15]
    assert [column.gaps for column in agreed.columns] == [False, True]


def test_a_column_in_other_units_at_the_largest_site_barely_moves_its_scale():
    rng = np.random.default_rng(2)
    weights = [rng.normal(77, 15, rows) * (1000 if rows == 4000 else 1) for rows in ROWS]
    (found,) = survey([statistics(column) for column in weights])[0].columns
    assert 60 < found.mean < 100
    assert 10 < found.scale < 35


def test_columns_that_are_constant_or_nearly_absent_get_a_usable_scale_or_none():
    def site(n, rows):
        only_here = np.arange(rows, dtype=float) if n < 3 else np.full(rows, np.nan)
        return statistics(
            np.zeros(rows), np.full(rows, 2015.0), np.full(rows, 100.0 * n), only_here
        )

    zero, year, altitude, rare = survey([site(*pair) for pair in enumerate(ROWS)])[0].columns
    assert (zero.mean, zero.scale) == (0, 1)
    assert abs(2015 - year.mean) <= year.scale
    assert max(abs(metres - altitude.mean) for metres in (0, 500)) < 3 * altitude.scale
    assert rare is None


def lowest(question):
    return Answer([0] * len(question.form.choices), counts=[1 - LARGEST] * question.form.counts)


def highest(question):
    picks = [max(options - 2, 1) for options in question.form.choices]
    return Answer(picks, counts=[LARGEST - 1] * question.form.counts)


def cancelling(sites, rng):
    """Knows every site's sums, cancels them, and adds whatever it likes."""

    def liar(question):
        if not question.has_counts:
            return [lowest, highest][rng.integers(2)](question)
        sums = np.sum([question.answer(site).counts for site in sites], 0).tolist()
        return Answer((), counts=[int(rng.integers(-(2**15), 2**15)) - s for s in sums])

    return liar


@pytest.mark.parametrize("seed", range(150))
def test_hostile_sites_keep_a_scale_within_the_stated_bound(seed):
    rng = np.random.default_rng(seed)
    hostile = int(rng.integers(1, 4))
    centre, spread = rng.normal() * 10 ** rng.uniform(-3, 4), 10 ** rng.uniform(-2, 3)
    shifts = rng.normal(0, spread * 10 ** rng.uniform(-2, 1), 2 * hostile + int(rng.integers(2, 5)))
    widths = spread * rng.uniform(0.3, 1, len(shifts))
    sites = [statistics(rng.normal(centre + s, w, 50)) for s, w in zip(shifts, widths, strict=True)]
    tricks = [lowest, highest, cancelling(sites, rng), lambda q: random_answer(rng, q.form)]
    liars = [tricks[i] for i in rng.integers(4, size=hostile)]
    (found,) = survey(sites, liars, hostile)[0].columns

    means, deviations = np.array([(s.columns[0].mean, s.columns[0].deviation) for s in sites]).T
    width = deviations.max() + np.ptp(means)
    assert means.min() - 2 * width <= found.mean <= means.max() + 2 * width
    assert deviations.min() / 3 <= found.scale <= 3 * width


def test_a_site_cannot_vouch_for_a_column_and_then_set_its_mean():
    rng = np.random.default_rng(6)
    years = [rng.normal(2015, 3, 50) if n < 3 else np.full(50, np.nan) for n in range(5)]
    sites = [statistics(column) for column in years]

    def liar(question):
        if question.has_counts:
            return lowest(question)
        return question.answer(sites[4 if question.ranges else 0])

    assert survey(sites, [liar], hostile=1)[0].columns == [None]


def test_nothing_that_is_opened_tells_how_the_rows_are_divided_among_the_sites():
    """One site lacks a yes-or-no column, whose sum and sum of squares are otherwise equal, and
    another has a column in other units. A stand-in times their rows would show those."""
    rng = np.random.default_rng(4)
    columns = [[rng.normal(60, 15, 100), 1.0 * (rng.random(100) < 0.3)] for _ in range(6)]
    columns[0][1][:], columns[1][0] = np.nan, 1000 * columns[1][0]

    def opened(copies):
        sites = [
            statistics(*(np.tile(column, n) for column in own), class_counts=(90 * n, 10 * n))
            for n, own in zip(copies, columns, strict=True)
        ]
        return [totals.encode() for totals in survey(sites)[1]]

    assert opened((1, 2, 3, 4, 5, 15)) == opened((9, 7, 5, 3, 3, 3))


def test_no_question_places_a_sites_mean_finer_than_a_third_of_a_deviation():
    rng = np.random.default_rng(5)
    sites = [statistics(rng.normal(2015, 3, 5000)) for _ in range(6)]
    moved = [
        replace(s, columns=[replace(s.columns[0], mean=2015.1 + n / 100)])
        for n, s in enumerate(sites)
    ]
    swapped = [replace(s, columns=[replace(s.columns[0], mean=2015.3)]) for s in sites]
    first, second = (survey(own)[1][:-1] for own in (moved, swapped))
    assert len(first) > 1
    assert [totals.encode() for totals in first] == [totals.encode() for totals in second]
