"""How an answer becomes a vector, and the robust readings of a histogram."""

import numpy as np
import pytest

from fl_chain.errors import Refusal
from fl_chain.tallies.form import (
    LARGEST,
    Answer,
    Form,
    Totals,
    four_squares,
    median,
    trimmed,
)
from fl_chain.tallies.validation import FORM
from tests.tallies.sites import random_answer


def test_any_length_is_filled_by_four_squares():
    rng = np.random.default_rng(0)
    hard = [4**k * (8 * m + r) for k in (0, 5, 18) for m in (0, 1, 100) for r in (2, 6, 7)]
    for total in [*range(300), *hard, 2**45, *rng.integers(0, 2**45, 300).tolist()]:
        roots = four_squares(total)
        assert (len(roots), sum(root**2 for root in roots)) == (4, total)


def test_every_answer_has_the_same_lengths_so_they_say_nothing_of_it():
    rng = np.random.default_rng(1)
    for _ in range(20):
        vector = FORM.vector(random_answer(rng, FORM))
        lengths = [int(vector[part.span] @ vector[part.span]) for part in FORM.parts]
        assert lengths == [part.squared_length for part in FORM.parts]
        assert sum(lengths) <= 2**46  # or the wrap-around proof could fail an honest site


def test_a_number_that_could_wrap_around_is_not_sent():
    with pytest.raises(ValueError, match="too large"):
        Form(counts=1).vector(Answer((), counts=[LARGEST]))


def test_sums_are_read_back_only_under_their_own_form():
    form, rng = Form((3, 2), counts=2), np.random.default_rng(2)
    answers = [random_answer(rng, form) for _ in range(4)]
    totals = Totals.plain(form, answers, answers)
    again = Totals.decode(form, totals.encode())
    assert again.counts == np.sum([answer.counts for answer in answers], 0).tolist()
    assert [histogram.sum() for histogram in again.histograms] == [4, 4]
    for data in (b"", totals.encode()[:-8], totals.encode() + b"0"):
        with pytest.raises(Refusal):
            Totals.decode(form, data)


def test_the_median_and_the_trimmed_range_lie_among_the_honest_picks():
    rng = np.random.default_rng(3)
    for _ in range(500):
        hostile = int(rng.integers(0, 5))
        honest = rng.integers(10, 20, hostile + int(rng.integers(1, 9)))
        false = rng.choice([0, 29, 15], hostile)
        histogram = np.bincount(np.append(honest, false), minlength=30)
        middle = trimmed(histogram, hostile)
        assert honest.min() <= middle[0] <= median(histogram) <= middle[-1] <= honest.max()
