"""`train.collate`, `train.step` and `train.evaluate`, and examples of every form."""

import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence

from fl_chain import InputError
from fl_chain.scores import own_scores
from tests.learning.toys import CLIENTS, TEST, Calls, mapped, one_step, train

X, Y = TEST.tensors
RAGGED = [(X[i : i + 1 + i % 3], int(Y[i])) for i in range(20)]


def linear():
    return nn.Linear(6, 4)


def plain_loss(module):
    return functional.cross_entropy(module(X), Y)


class Recurrent(nn.GRU):
    def forward(self, sequences):
        return super().forward(sequences)[1][0]


def packed(examples):
    sequences, labels = zip(*examples, strict=True)
    return pack_sequence(sequences, enforce_sorted=False), torch.tensor(labels)


def test_a_collate_function_makes_the_batches_of_training_and_testing():
    sequences, labels = packed(RAGGED)

    def loss(module):
        return functional.cross_entropy(module(sequences), labels)

    run = one_step(Recurrent(6, 4), RAGGED, loss, **{"train.collate": packed})
    assert run.loss == pytest.approx(loss(run.model).item())
    with pytest.raises(InputError, match=r"set train\.collate"):
        train(Recurrent(6, 4), [RAGGED] * 3, None)


@pytest.mark.parametrize(
    "recipe", [{"batch": 1}, {"function": lambda m, _: m.first.reset_parameters()}]
)
def test_a_ragged_test_set_is_scored_one_by_one(recipe):
    run = train(Calls(lambda m, x: m.first(x.mean(1))), [RAGGED] * 3, RAGGED, train=recipe)
    each = [functional.cross_entropy(run.model(x[None]), torch.tensor([y])) for x, y in RAGGED]
    assert run.loss == pytest.approx(torch.stack(each).mean().item())


@pytest.mark.parametrize(
    "form",
    [
        lambda i: {"index": i, "image": X[i], "path": f"{i}.png", "note": None, "label": Y[i]},
        lambda i: {"input": X[i], "mask": X[0], "target": Y[i]},
        lambda i: {"features": X[i].tolist(), "label": int(Y[i])},
        lambda i: (X[i].tolist(), int(Y[i])),
    ],
)
def test_examples_reach_the_model_whatever_their_fields_are_called(form):
    one_step(linear(), list(map(form, range(400))), plain_loss)


def test_a_field_that_the_model_does_not_get_is_named(capsys):
    rows = [{"input": x, "mask": x, "label": y} for x, y in TEST]
    train(linear, [rows] * 3, None, rounds=1, progress=True)
    assert "no argument for mask" in capsys.readouterr().out


def rebuilding_error(net, rows):
    return functional.mse_loss(net(rows), rows)


def test_data_without_labels_trains_by_a_step_or_by_the_models_own_loss():
    given = {"train.step": rebuilding_error}
    run = one_step(nn.Linear(6, 6), list(X), lambda m: rebuilding_error(m, X), **given)
    assert (run.r2, run.loss) == (None, pytest.approx(rebuilding_error(run.model, X).item()))
    start = Calls(lambda m, x: {"loss": m.first(x).square().mean()})
    run = one_step(start, [{"x": x} for x in X], lambda m: m(X)["loss"])
    assert run.loss == pytest.approx(run.model(X)["loss"].item())


def classifying_step(net, batch):
    return functional.cross_entropy(net(batch[0]), batch[1])


def test_a_step_with_a_stated_task_is_scored_marked_and_attacked_as_usual():
    given = {"task": "classification", "attack": {"name": "label-flip", "fraction": 0.25}}
    run = train(linear, **given, **{"train.step": f"{__name__}:classifying_step"})
    usual = train(linear, **given)
    assert (run.model_hash, run.accuracy) == (usual.model_hash, usual.accuracy)
    marks = {"owners": 1, "triggers": 4}
    marked = train(linear, train={"step": classifying_step}, watermark=marks)
    assert (marked.rounds[-1].absent, marked.owners[0]["triggers"]) == ([], 4)


def test_a_users_scores_reach_the_line_and_the_summary_and_survive_a_resume(tmp_path, capsys):
    def evaluate(net, rows):
        assert (net.training, rows) == (False, ["any", "thing"])
        return {"accuracy": 0.25, "dice": net.bias.sum(), "wild": float("nan")}

    def run(**given):
        return train(linear, CLIENTS, ["any", "thing"], train={"evaluate": evaluate}, **given)

    first = run(out=tmp_path, rounds=1, progress=True)
    dice = first.model.bias.sum().item()
    assert (first.accuracy, first.loss, first.metrics) == (0.25, None, {"dice": dice, "wild": None})
    assert f"round 1/1  accuracy 25.00%  dice {dice:.4g}" in capsys.readouterr().out
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["metrics"] == summary["rounds"][0]["metrics"] == first.metrics
    assert run(out=tmp_path, rounds=2, resume=True).rounds[0].metrics == first.metrics


@pytest.mark.parametrize(
    ("cause", "given"),
    [
        ("train.step must take the model and a batch", {"train.step": lambda batch: 0}),
        ("train.step must give a tensor of one", {"train.step": lambda m, b: m(b[0])}),
        ("train.step raised KeyError", {"train.step": lambda m, b: {}["x"]}),
        ("depend on any parameter", {"train.step": lambda m, b: b[0].sum()}),
        ("cannot go with train.loss", {"train.step": classifying_step, "train.loss": "mse"}),
        ("cannot cover a train.step", {"train.step": classifying_step, "privacy.epsilon": 1}),
        (
            "needs the built-in training",
            {"train.step": classifying_step, "watermark": {"owners": 1, "method": "mixed"}},
        ),
        ("train.collate raised ZeroDivisionError", {"train.collate": lambda rows: 1 / 0}),
        ("train.evaluate must give a dictionary", {"train.evaluate": lambda m, d: 0.5}),
        ("one number for each score, but f1", {"train.evaluate": lambda m, d: {"f1": [1, 2]}}),
        ("train.loss fails on .* IndexError", {"train.loss": lambda outputs, y: outputs[99]}),
        ("train.loss must give a tensor of one", {"train.loss": nn.NLLLoss(reduction="none")}),
        ("needs a model that returns a `loss`", {"train.loss": "model"}),
        ("not from 0 to 1", {"train.outputs": "probabilities"}),
        ("1 or -1", {"train.class_axis": 2}),
    ],
)
def test_bad_functions_and_settings_are_named(cause, given):
    with pytest.raises(InputError, match=cause):
        train(linear, **given)


@pytest.mark.parametrize(
    ("cause", "form"),
    [
        ("name its fields as those", lambda x, y: [{"a": r, "b": r, "label": 0} for r in x]),
        ("both 'label' and 'y'", lambda x, y: [{"a": r, "y": 0, "label": 0} for r in x]),
        ("no targets.*train.step", lambda x, y: list(x)),
        ("pass one split", lambda x, y: {"train": x, "test": y}),
        ("several targets", lambda x, y: [(r, {"a": 0, "b": 1}) for r in x]),
    ],
)
def test_examples_that_are_unclear_are_refused(cause, form):
    with pytest.raises(InputError, match=cause):
        train(linear, *mapped(form))


WEIGHTS = torch.tensor([1.0, 9.0, 0.0, 2.0])


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(WEIGHTS),
        nn.CrossEntropyLoss(WEIGHTS, ignore_index=1, label_smoothing=0.1),
        nn.CrossEntropyLoss(reduction="sum"),
        partial(functional.cross_entropy, weight=WEIGHTS),
        partial(functional.cross_entropy, weight=WEIGHTS, reduction="sum"),
        lambda outputs, y: functional.cross_entropy(outputs, y, WEIGHTS),
        lambda outputs, y: functional.cross_entropy(outputs, y, reduction="sum"),
    ],
)
def test_the_test_loss_is_that_of_the_whole_test_set(loss):
    order = Y.argsort()  # so that the batches differ in their classes
    run = train(linear, CLIENTS, (X[order], Y[order]), rounds=1, **{"train.loss": loss})
    assert run.loss == pytest.approx(loss(run.model(X), Y).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("given", "shown", "warning"),
    [
        (1 + 1e-9, "accuracy 100.00%", None),
        (87.5, "accuracy 87.50%", "87.5 from train.evaluate is read as per cent"),
        (350, "own_accuracy 350", "is kept as the metric own_accuracy"),
    ],
)
def test_an_accuracy_that_is_no_fraction_is_warned_of(given, shown, warning, caplog):
    assert own_scores({"accuracy": given}, "train.evaluate").shown() == [shown]
    assert warning in caplog.text if warning else not caplog.text
