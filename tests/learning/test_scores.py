"""The scores for rare classes, thresholds, and the rows that an evaluation hands on."""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

import fl_chain
from fl_chain.explorer.server import FolderExplorer
from fl_chain.learning.scores import log_odds_of
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.training.workload import build_workload

BINARY = {
    "two logits": lambda: nn.Linear(3, 2),
    "two probabilities": lambda: nn.Sequential(nn.Linear(3, 2), nn.Softmax(1)),
    "one logit": lambda: nn.Linear(3, 1),
    "one probability": lambda: nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()),
}


def examples(*fractions, count=600):
    rng = np.random.default_rng(0)
    labels = rng.choice(len(fractions), count, p=fractions)
    return (rng.normal(size=(count, 3)) + labels[:, None]).astype(np.float32), labels


def evaluated(make, data, threshold=None, **settings):
    """The first model's evaluation, and its outputs."""
    settings = SimulationSettings.of({"clients": 3}, settings)
    workload = build_workload(settings, make, fl_chain.Datasets([data] * 3, data))
    evaluation = workload.learner.evaluate(workload.first, workload.test, threshold)
    assert workload.scores(workload.first, 1, threshold) == evaluation.scores
    return evaluation, workload.learner.module(torch.from_numpy(data[0])).detach()


@pytest.mark.parametrize("form", BINARY)
@pytest.mark.parametrize(("rare", "threshold"), [(1, None), (1, 0.42), (0, 0.55)])
def test_two_classes_in_any_form_are_scored_at_the_threshold(form, rare, threshold):
    data = _, labels = examples(*np.roll([0.1, 0.9], rare))
    found, outputs = evaluated(BINARY[form], data, threshold)
    squash = {"two logits": lambda z: z.softmax(1), "one logit": torch.sigmoid}.get(form)
    ones = (squash(outputs) if squash else outputs)[:, -1].numpy()
    said, scores = ones > (threshold or 0.5), found.scores
    assert 0 < said.mean() < 1
    assert (scores.accuracy, scores.balanced_accuracy, scores.recall) == pytest.approx(
        (
            metrics.accuracy_score(labels, said),
            metrics.balanced_accuracy_score(labels, said),
            metrics.recall_score(labels, said, pos_label=rare),
        )
    )
    precision = metrics.average_precision_score(labels == rare, ones if rare else -ones)
    assert scores.average_precision == pytest.approx(precision)
    assert scores.auc == pytest.approx(metrics.roc_auc_score(labels, ones))
    assert 1 / (1 + np.exp(-found.log_odds)) == pytest.approx(np.c_[1 - ones, ones], abs=1e-6)
    assert (found.count, found.labels.tolist(), found.outputs) == (600, labels.tolist(), None)


def test_among_more_classes_recall_is_the_rarest_ones_and_ignored_rows_stay_out():
    data = _, labels = examples(0.6, 0.05, 0.35)
    labels[:50] = -100
    found, outputs = evaluated(lambda: nn.Linear(3, 3), data)
    labels, chances, scores = labels[50:], outputs[50:].softmax(1).numpy(), found.scores
    recalls = metrics.recall_score(labels, chances.argmax(1), average=None)
    assert (scores.recall, scores.balanced_accuracy) == pytest.approx((recalls[1], recalls.mean()))
    precision = metrics.average_precision_score(np.eye(3)[labels], chances)
    assert scores.average_precision == pytest.approx(precision)
    assert (found.count, found.log_odds.shape) == (550, (550, 3))
    with pytest.raises(fl_chain.InputError, match="a threshold is for two classes"):
        evaluated(lambda: nn.Linear(3, 3), data, 0.3)


def test_even_classes_have_no_scores_for_a_rare_one():
    scores = evaluated(BINARY["two logits"], examples(0.6, 0.4))[0].scores
    assert [scores.balanced_accuracy, scores.average_precision, scores.recall] == [None] * 3
    assert scores.shown()[0].startswith("accuracy")


def test_log_odds_hold_where_a_probability_rounds_to_one():
    found = log_odds_of(torch.tensor([[200.0, 0, 0], [0, 0, 0]]))
    expected = [[200 - np.log(2), -200, -200], [-np.log(2)] * 3]
    assert found.numpy() == pytest.approx(np.array(expected))


def test_only_a_regression_of_one_value_hands_on_its_rows():
    inputs, _ = examples(1.0)
    found, outputs = evaluated(lambda: nn.Linear(3, 1), (inputs, inputs.sum(1)))
    assert found.outputs == pytest.approx(outputs[:, 0].numpy(), abs=1e-6)
    assert (found.targets.tolist(), found.labels) == (inputs.sum(1).tolist(), None)
    assert evaluated(lambda: nn.Linear(3, 3), (inputs, inputs))[0].outputs is None


def test_a_rare_class_leads_the_rounds_line_the_summary_and_the_explorer(tmp_path, capsys):
    data = examples(0.95, 0.05)
    run = fl_chain.simulate(nn.Linear(3, 2), [data] * 5, data, rounds=1, out=tmp_path)
    assert f"1/1  balanced accuracy {run.balanced_accuracy:.2%}  aver" in capsys.readouterr().out
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert list(summary)[1:4] == ["balanced_accuracy", "average_precision", "recall"]
    assert summary["recall"] == summary["rounds"][0]["recall"] == run.recall is not None
    pages = FolderExplorer(tmp_path).pages
    assert (pages.score_name, pages.scores) == ("balanced accuracy", {1: run.balanced_accuracy})
