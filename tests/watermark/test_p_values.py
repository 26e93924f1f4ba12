"""The p-value is what it says, for models that know nothing of the key."""

from fractions import Fraction
from itertools import product

import numpy as np
import pytest
import torch

from fl_chain.errors import InputError
from fl_chain.watermark.key import Key
from fl_chain.watermark.verification import (
    ask,
    chance,
    chance_of_total,
    judge,
    points_of,
    verify,
)


def test_the_chance_of_hits_is_the_binomials_tail():
    for hits, bound in ((28, 1e-6), (37, 2**-40), (46, 2**-64)):
        assert chance(hits, 100, 10) < bound < chance(hits - 1, 100, 10)
    assert (chance(0, 5, 3), chance(2, 2, 3)) == (1, Fraction(1, 9))


def test_the_chance_of_a_total_is_that_of_counting_every_labelling(rng):
    points = points_of(rng.normal(size=(7, 3)))
    totals = np.array([sum(row) for row in product(*points)])
    for total in range(totals.min() - 1, totals.max() + 2):
        assert chance_of_total(points, total) == pytest.approx((totals >= total).mean(), rel=1e-12)


def test_the_far_tail_of_a_total_keeps_its_digits():
    points = np.eye(10, dtype=np.int64)[np.arange(1000) % 10]
    assert chance_of_total(points, 500) / float(chance(500, 1000, 10)) == pytest.approx(
        1, rel=1e-10
    )


@pytest.mark.parametrize("kind", ["logits", "equal rows", "one wild score", "classes"])
def test_over_all_labellings_no_p_value_is_too_small(kind, rng):
    scores = {
        "logits": rng.normal(size=(6, 3)),
        "equal rows": np.tile(rng.normal(size=3), (6, 1)),
        "one wild score": rng.normal(size=(6, 3)) + np.eye(6, 3) * [1e30, 0, 0],
        "classes": np.where(np.eye(3)[rng.integers(3, size=6)], 1.0, -np.inf),
    }[kind]
    found = np.sort([judge(scores, y, 2).p_value for y in product(range(3), repeat=6)])
    at_most = np.searchsorted(found, found, side="right") / len(found)
    assert (at_most <= found * (1 + 1e-9)).all()
    assert found[0] == pytest.approx(2 / 3**6) or kind == "one wild score"


def unrelated_p_values(rng, count, triggers):
    """Each from a new key and a new network, whose answers take one of four forms."""
    answers = (lambda s: s, lambda s: s.softmax(1), lambda s: s.argmax(1), lambda s: s**3)
    for number in range(count):
        # Three features have eight triggers between them, so most of these keys repeat inputs.
        features, classes = int(rng.choice([3, 20])), int(rng.choice([2, 3, 10]))
        key = Key(rng.bytes(20), (features,), classes, triggers, secret=rng.bytes(32))
        first, second, bias = (
            torch.from_numpy(rng.normal(size=shape)).float()
            for shape in ((features, 8), (8, classes), classes)
        )
        scores = (torch.from_numpy(key.inputs) @ first).relu() @ second / 10 + bias
        given = iter(answers[number % 4](scores).split(64))
        yield verify(lambda _, given=given: next(given), key, rng.bytes(32)).p_value


@pytest.mark.slow
def test_over_10000_unrelated_keys_and_models_p_values_are_no_smaller_than_uniform(rng):
    found = np.array(list(unrelated_p_values(rng, 10_000, 16)))
    for level in (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 0.9):
        assert (found <= level).mean() <= level
    assert (found <= 0.1).mean() > 0.03  # nor far larger


def test_logits_and_their_probabilities_are_judged_alike(rng):
    labels = rng.integers(4, size=200)
    logits = torch.from_numpy(rng.normal(size=(200, 4)) + np.eye(4)[labels] + [5, 0, 0, 0])
    inputs = np.arange(200, dtype=np.float32)

    def found(form, scores=logits, labels=labels, classes=4):
        return judge(ask(lambda x: form(scores[x.long()]), inputs, classes), labels, 2)

    plain = found(lambda s: s)
    assert (plain.verified, found(lambda s: s.softmax(1))) == (True, plain)
    assert found(lambda s: s.log_softmax(1).numpy()) == plain
    bare = found(lambda s: s.argmax(1).tolist())
    assert (bare.hits, bare.verified) == (plain.hits, False)

    one = torch.from_numpy(rng.normal(size=200) + 2 * (labels % 2))
    odds = found(lambda s: s, one, labels % 2, 2)
    assert (odds.verified, found(torch.sigmoid, one, labels % 2, 2)) == (True, odds)


@pytest.mark.parametrize("answer", [torch.nan, torch.inf, 7, -1])
@pytest.mark.parametrize("width", [1, 3, 5])
def test_a_suspect_that_answers_nonsense_proves_nothing(answer, width):
    key = Key(bytes(20), (4,), 3, 60, secret=bytes(32))
    assert verify(lambda x: torch.full((len(x), width), answer), key, bytes(32)).p_value > 0.01


def test_a_suspect_that_gives_too_few_answers_is_refused():
    with pytest.raises(InputError, match="for each of a batch"):
        verify(lambda _: [1, 2], Key(bytes(20), (4,), 3, 5), bytes(32))
