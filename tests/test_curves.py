"""The areas and cuts that come from counts by level, against scikit-learn on the rows."""

import numpy as np
import pytest
from sklearn import metrics

from fl_chain import curves


@pytest.mark.parametrize("seed", range(12))
def test_rows_and_histograms_give_what_scikit_learn_does(seed):
    rng = np.random.default_rng(seed)
    labels = np.append(rng.random(150) < rng.uniform(0.02, 0.9), [True, False])
    levels = [3, 20, 60][seed % 3]
    scores = (rng.normal(labels * rng.normal(1), 1) * levels / 8 + levels / 2).clip(0, levels - 1)
    scores = scores.astype(int)
    histogram = [np.bincount(scores[labels == c], minlength=levels) for c in (True, False)]
    for counts in (histogram, curves.by_level(scores, labels)):
        assert curves.auc(*counts) == pytest.approx(metrics.roc_auc_score(labels, scores))
        precision = metrics.average_precision_score(labels, scores)
        assert curves.average_precision(*counts) == pytest.approx(precision)
    each = [metrics.balanced_accuracy_score(labels, scores >= cut) for cut in range(levels + 1)]
    assert each[curves.best_cut(*histogram)] == pytest.approx(max(each))


def test_the_best_cut_lies_in_the_middle_of_a_gap():
    assert curves.best_cut([0, 0, 0, 0, 0, 3], [7, 0, 0, 0, 0, 0]) == 3
    assert curves.best_cut([0, 0, 0, 0, 3], [7, 0, 0, 0, 0]) == 2


@pytest.mark.parametrize("function", [curves.auc, curves.average_precision, curves.best_cut])
def test_one_class_alone_has_no_curve(function):
    assert [function([0, 0], [1, 2]), function([1, 2], [0, 0]), function([], [])] == [None] * 3


def test_which_classes_are_rare():
    rare = [[98, 2], [19, 81], [11] * 9 + [3], [90, 0, 10]]
    usual = [[80, 20], [357, 212], [10] * 9 + [5], [50, 50, 0], [100, 0], []]
    assert [curves.is_rare(counts) for counts in rare + usual] == [True] * 4 + [False] * 6
