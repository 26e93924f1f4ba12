"""A model's scores from the sums, against scikit-learn on the pooled rows, and under attack."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from sklearn import metrics

from fl_chain.scores import Evaluation, Scores
from fl_chain.tallies.form import Totals
from fl_chain.tallies.validation import FORM, Validation, answer, conclude, threshold_of
from tests.tallies.sites import binary, hospital, random_answer

ROWS = (1500, 600, 300, 200, 90, 60)


def tallied(answers, pooled=True, hostile=1, own=None):
    for one in answers:
        FORM.vector(one)  # or the edges would leave it out
    found = conclude(Totals.plain(FORM, answers, answers if pooled else []), hostile, False, own)
    assert Validation.decode(found.encode()) == found
    return found


def answers_of(evaluations):
    return [answer(evaluation, True, None) for evaluation in evaluations]


@pytest.mark.parametrize(("base", "stretch"), list(product((-4.5, 0, 4.5), (0.05, 1, 20))))
def test_pooled_scores_are_those_of_all_the_rows_together(base, stretch):
    """Also for a model that has hardly begun, and for one that is far too sure."""
    rng = np.random.default_rng(0)
    sites = [hospital(rng, rows, base + rng.normal(0, 0.7)) for rows in ROWS]
    sites = [(stretch * log_odds, labels) for log_odds, labels in sites]
    found = tallied(answers_of(binary(*site) for site in sites))
    log_odds, labels = map(np.concatenate, zip(*sites, strict=True))
    said = 1 / (1 + np.exp(-log_odds)) > (found.threshold or 0.5)

    assert found.scores.auc == pytest.approx(metrics.roc_auc_score(labels, log_odds), abs=1e-3)
    assert found.scores.loss == pytest.approx(binary(log_odds, labels).scores.loss, rel=1e-4)
    assert found.scores.accuracy == pytest.approx((said == labels).mean(), abs=1e-6)
    assert (found.threshold is None) == (found.scores.recall is None) == (base == 0)
    if base:
        balanced = metrics.balanced_accuracy_score(labels, said)
        recall = metrics.recall_score(labels, said, pos_label=base < 0)
        assert found.scores.balanced_accuracy == pytest.approx(balanced, abs=1e-6)
        assert found.scores.recall == pytest.approx(recall, abs=1e-6)
    if base and stretch == 1:
        precision = metrics.average_precision_score(labels == (base < 0), -base * log_odds)
        assert found.scores.average_precision == pytest.approx(precision, abs=0.02)
        assert found.scores.balanced_accuracy > 0.7


@pytest.mark.parametrize("classes", [3, 10, 32])
def test_several_classes_are_pooled_too(classes):
    rng = np.random.default_rng(classes)
    labels = rng.choice(classes, 6000, p=np.append(0.1, np.ones(classes - 1)) / (classes - 0.9))
    logits = rng.normal(size=(6000, classes)) + 2 * np.eye(classes)[labels]
    rest = [np.logaddexp.reduce(np.delete(logits, k, 1), 1) for k in range(classes)]
    log_odds, parts = logits - np.transpose(rest), np.split(np.arange(6000), [50, 200, 1000, 3000])
    sites = [Evaluation(Scores(loss=1), len(p), log_odds[p], labels[p]) for p in parts]
    scores = tallied(answers_of(sites)).scores

    areas = [metrics.roc_auc_score(labels == k, log_odds[:, k]) for k in range(classes)]
    assert scores.auc == pytest.approx(np.mean(areas), abs=2e-3)
    assert scores.accuracy == pytest.approx((logits.argmax(1) == labels).mean(), abs=1e-6)
    balanced = metrics.balanced_accuracy_score(labels, logits.argmax(1))
    assert scores.balanced_accuracy == pytest.approx(balanced, abs=1e-6)


def test_a_regressions_r2_is_the_pooled_one_and_not_the_sites_mean():
    rng = np.random.default_rng(1)
    targets = [rng.normal(3 * n, 1, rows) for n, rows in enumerate(ROWS)]
    outputs = [own + rng.normal(size=len(own)) for own in targets]
    sites = [
        Evaluation(Scores(loss=1, r2=metrics.r2_score(y, said)), len(y), outputs=said, targets=y)
        for y, said in zip(targets, outputs, strict=True)
    ]
    pooled = metrics.r2_score(np.concatenate(targets), np.concatenate(outputs))
    assert tallied(answers_of(sites)).scores.r2 == pytest.approx(pooled, abs=1e-5)
    assert tallied(answers_of(sites), pooled=False).scores.r2 == pytest.approx(0, abs=0.1)


def test_a_score_of_the_users_own_is_a_mean_by_examples():
    sites = [Evaluation(Scores(perplexity=np.e**n), rows) for n, rows in enumerate((1, 1, 1, 7))]
    found = tallied([answer(site, True, -site.count) for site in sites], own="gain")
    assert found.scores == Scores(perplexity=float(f"{np.e**2.4:.6g}"), metrics={"gain": -5.2})


def test_a_site_that_lacks_a_score_does_not_show_its_rows():
    def opened(*rows):
        sites = [Evaluation(Scores(loss=1), count) for count in rows]
        answers = [answer(site, True, None if n == 0 else 0) for n, site in enumerate(sites)]
        assert tallied(answers, own="gain").scores.metrics == {"gain": None}
        return Totals.plain(FORM, answers, answers).encode()

    assert opened(777, 100, 100, 100) == opened(77, 300, 300, 400)


def test_without_the_whole_panel_nothing_is_opened_that_is_constant_at_a_site():
    """Two sums that differ by one site show that site's part. Its model calls everyone well, so its
    accuracy and its loss would give its share of positives; here that is from 1% to 20%."""
    others = answers_of(binary(*hospital(np.random.default_rng(2), n, -3)) for n in ROWS[:5])

    def own_part(ill, well):
        log_odds = np.append(np.tile([-1.0, -1, -1, -3], ill), np.tile([-1.0, -3, -3, -3], well))
        everyone = [*others, *answers_of([binary(log_odds, np.arange(len(log_odds)) < 4 * ill)])]
        return Totals.plain(FORM, everyone, []).values - Totals.plain(FORM, others, []).values

    assert own_part(1, 99).any()
    assert all(np.array_equal(own_part(1, 99), own_part(*mix)) for mix in ((10, 990), (4, 16)))
    which_score = slice(sum(FORM.choices[:3]), sum(FORM.choices[:4]))
    assert np.array_equal(own_part(1, 99)[which_score], own_part(0, 50)[which_score])


def test_without_the_whole_panel_the_score_is_the_middle_sites_whatever_a_liar_says():
    rng = np.random.default_rng(4)
    honest = [binary(*hospital(rng, rows, -1)) for rows in ROWS]
    areas = sorted(site.scores.auc for site in honest)
    for _ in range(20):
        found = tallied([*answers_of(honest), random_answer(rng, FORM)], pooled=False)
        assert areas[1] - 0.01 <= found.scores.auc <= areas[-2] + 0.01
        assert found.scores == Scores(auc=found.scores.auc)


@pytest.mark.parametrize(("sites", "hostile"), [(4, 1), (6, 1), (7, 2), (20, 6)])
def test_false_votes_cannot_overrule_the_honest_sites(sites, hostile):
    site = binary(*hospital(np.random.default_rng(3), 100, 0))
    for preferring, lie in product(range(sites - hostile + 1), (False, True)):
        votes = [True] * preferring + [False] * (sites - hostile - preferring) + [lie] * hostile
        is_best = tallied([answer(site, vote, None) for vote in votes], hostile=hostile).is_best
        if preferring > sites / 2:
            assert is_best
        if preferring <= sites / 2 - hostile:
            assert not is_best


@pytest.mark.parametrize("seed", range(60))
def test_whatever_liars_send_the_threshold_stays_between_those_of_honest_sites(seed):
    rng = np.random.default_rng(seed)
    honest = [binary(*hospital(rng, rows, -4)) for rows in ROWS[:5]]
    lies = [random_answer(rng, FORM) for _ in range(2)]
    if seed % 2:  # in form, and made to hide that a class is rare or to move the best cut
        sham = answer(binary(rng.normal(rng.normal(0, 5), 1, 10**5), rng.random(10**5) < 0.1), 1, 0)
        lies = [replace(sham, choices=(1, int(rng.integers(64)), 2, 0, 0))] * 2
    if seed % 3 == 0:
        lies = [replace(lie, curves=-lie.curves) for lie in lies]
    found = tallied(answers_of(honest) + lies, pooled=seed % 5 > 0, hostile=2)
    own = [threshold_of(site) for site in honest]
    assert min(own) <= found.threshold <= max(own)
