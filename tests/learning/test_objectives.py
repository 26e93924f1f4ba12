"""The choice of a loss: right, said aloud, or refused with the setting that decides it."""

import json
from dataclasses import replace
from functools import partial
from math import exp
from types import SimpleNamespace

import pytest
import safetensors
import torch
from torch import nn
from torch.nn import functional

import fl_chain
from fl_chain import InputError
from fl_chain.deployment.settings import DeploymentSettings
from fl_chain.learning.state import tensors_of
from fl_chain.protocol.model import Model
from fl_chain.training.datasets import Datasets
from fl_chain.training.workload import build_workload
from tests.learning.toys import CLIENTS, TEST, Calls, mapped, one_step, train


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def linear(outputs=4, *tail):
    return nn.Sequential(nn.Linear(6, outputs), *tail)


class Bigram(nn.Module):
    def __init__(self, packed, shift=1, ignored=-100):
        super().__init__()
        self.table, self.packed = nn.Embedding(8, 8), packed
        self.loss = partial(next_token_loss, shift=shift, ignored=ignored)

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        return self.packed(None if labels is None else self.loss(logits, labels), logits)


def next_token_loss(logits, labels, shift=1, ignored=-100):
    kept = logits[:, : logits.shape[1] - shift].flatten(0, 1)
    wanted = labels[:, shift:].flatten()
    return functional.cross_entropy(kept, wanted, ignore_index=ignored, label_smoothing=0.1)


def named(loss, logits):
    return SimpleNamespace(loss=loss, logits=logits)


def keyed(loss, logits):
    return {"loss": loss, "logits": logits}


def loss_first(loss, logits):
    return logits if loss is None else (loss, logits)


# As many places as classes, so that the shapes do not tell the class axis.
TOKENS = (torch.arange(21)[:, None] + torch.arange(8)) % 8


@pytest.mark.parametrize(
    ("packed", "shift", "ignored", "given"),
    [
        (named, 1, -100, {}),
        (keyed, 0, -100, {}),
        (loss_first, 1, 0, {}),
        (lambda loss, logits: (logits, loss), 1, -100, {}),
        (loss_first, 1, -100, {"train.loss": next_token_loss}),
    ],
)
def test_a_sequence_model_is_trained_and_scored_as_its_loss_means(packed, shift, ignored, given):
    start, labels = Bigram(packed, shift, ignored), TOKENS.clone()
    labels[:5, 5:] = ignored
    test = {"train.batch": 21, **given}
    run = one_step(start, (TOKENS, labels), lambda m: m.loss(m.table(TOKENS), labels), **test)
    logits, wanted = run.model.table(TOKENS)[:, : 8 - shift], labels[:, shift:]
    logits, wanted = logits[wanted != ignored].detach(), wanted[wanted != ignored]
    assert run.accuracy == pytest.approx((logits.argmax(1) == wanted).float().mean().item())
    assert run.perplexity == pytest.approx(exp(functional.cross_entropy(logits, wanted)))


def test_the_loss_on_a_test_set_is_a_mean_over_its_tokens_whatever_the_batches():
    labels = TOKENS.clone()
    labels[:4], labels[12:, 3:] = -100, -100
    sites = [(TOKENS, TOKENS)] * 3
    run = train(Bigram(named), sites, (TOKENS, labels), rounds=1, **{"train.batch": 4})
    assert run.loss == pytest.approx(run.model(TOKENS, labels).loss.item())


def test_labels_that_would_be_shifted_twice_or_never_are_refused():
    following = (TOKENS + 1) % 8
    with pytest.raises(InputError, match="shifts them again"):
        train(Bigram(named), [(TOKENS, following)] * 3, None)
    given = {"train.loss": "cross-entropy", "train.class_axis": -1, "train.rate": 9}
    with pytest.raises(InputError, match="copy its input"):
        train(Bigram(named), [(TOKENS, TOKENS)] * 3, None, **given)
    assert (
        train(Bigram(named), [(TOKENS, following)] * 3, (TOKENS, following), **given).accuracy == 1
    )


class OwnLoss(nn.Linear):
    def forward(self, x, answers):
        values = super().forward(x)
        return named(functional.mse_loss(values[:, 0], answers), values)


def test_a_model_that_regresses_on_0_and_1_is_scored_as_a_regression():
    x, y = TEST.tensors[0], (TEST.tensors[1] > 1).float()
    run = one_step(OwnLoss(6, 1), (x, y), lambda m: m(x, y).loss)
    assert (run.accuracy, run.r2) == (
        None,
        pytest.approx(1 - run.loss / y.var(correction=0).item()),
    )


def test_a_users_loss_gets_all_outputs_and_the_targets_as_they_are():
    x, y = TEST.tensors
    start = Calls(lambda m, x: {"scores": m.first(x), "guess": m.second(x)[:, 0]})

    def loss(outputs, targets):
        assert targets["class"].dtype == torch.int16
        missed = (outputs["guess"] - targets["size"]).square().mean()
        return functional.cross_entropy(outputs["scores"], targets["class"].long() - 1) + missed

    targets = {"class": y.short() + 1, "size": x[:, 0]}
    rows = [(x[i], {key: t[i] for key, t in targets.items()}) for i in range(len(x))]
    run = one_step(start, rows, lambda m: loss(m(x), targets), **{"train.loss": loss})
    assert (run.accuracy, run.loss) == (None, pytest.approx(loss(run.model(x), targets).item()))


def test_a_loss_that_numbers_the_classes_in_its_own_way_gets_no_false_accuracy():
    def loss(outputs, targets):
        return functional.cross_entropy(outputs, targets - 1)

    run = train(linear, *mapped(lambda x, y: (x, y + 1)), **{"train.loss": loss})
    assert (run.accuracy, run.loss < 0.4) == (None, True)


@pytest.mark.parametrize(
    "given",
    [
        {"train.loss": nn.CrossEntropyLoss(ignore_index=255)},
        {"train.loss": partial(functional.cross_entropy, ignore_index=255)},
        {"train.loss": lambda out, y: functional.cross_entropy(out, y, ignore_index=255)},
        {"train.ignore_index": 255, "train.class_axis": 1},
    ],
)
def test_void_pixels_count_in_neither_the_loss_nor_the_accuracy(given):
    x = torch.randn(10, 3, 3, 3)
    y = x.argmax(1)
    y[:, 0] = 255
    loss = nn.CrossEntropyLoss(ignore_index=255)
    run = one_step(nn.Conv2d(3, 3, 1), (x, y), lambda m: loss(m(x), y), **given)
    right = (run.model(x).argmax(1) == y)[:, 1:]
    assert run.accuracy == pytest.approx(right.float().mean().item())


def test_missing_yes_or_no_labels_are_left_out():
    x, y = TEST.tensors
    y = torch.stack([y > 1, y % 2 == 1], 1).float().where(torch.rand(400, 2) < 0.7, -1)
    known = y >= 0

    def loss(module):
        return functional.binary_cross_entropy_with_logits(module(x)[known], y[known])

    run = one_step(linear(2), (x, y), loss, **{"train.ignore_index": -1})
    assert run.accuracy == pytest.approx(((run.model(x) > 0) == y)[known].float().mean().item())


@pytest.mark.parametrize(
    ("tail", "given"),
    [
        (lambda s: s.softmax(1), {}),
        (lambda s: s.softmax(1).clamp(1e-9).view(-1, 4), {"train.loss": "cross-entropy"}),
        (lambda s: s.log_softmax(1), {}),
        (lambda s: s.log_softmax(1).exp(), {"train.outputs": "probabilities"}),
    ],
)
def test_no_softmax_is_taken_twice(tail, given):
    x, y = TEST.tensors
    start = Calls(lambda m, x: tail(m.first(x)))
    run = one_step(start, TEST, lambda m: functional.cross_entropy(m.first(x), y), **given)
    assert run.loss == pytest.approx(functional.cross_entropy(run.model.first(x), y).item())


def ending(tail):
    return Calls(lambda m, x: tail(m.first(x)))


@pytest.mark.parametrize(
    ("cause", "make", "label"),
    [
        ("set train.outputs", lambda: ending(torch.sigmoid), lambda y: y),
        ("set train.outputs", lambda: ending(lambda s: s.softmax(0)), lambda y: y),
        ("set train.outputs", lambda: ending(lambda s: s.log_softmax(1).exp()), lambda y: y),
        ("set train.outputs", lambda: ending(lambda s: 1 - s[:, 0].sigmoid()), lambda y: y % 2),
        ("set train.loss to cross", lambda: ending(torch.sigmoid), lambda y: torch.eye(4)[y]),
        ("soft labels", linear, lambda y: torch.eye(4)[y] * 0.6 + 0.1),
        ("are -1, 1, so .* task=regression", lambda: linear(1), lambda y: y % 2 * 2 - 1),
        ("are 0, 1, 255", lambda: linear(1), lambda y: y.where(y < 2, 255)),
        ("class 255.*train.ignore_index", linear, lambda y: y.where(y < 2, 255)),
        (
            "set train.class_axis",
            lambda: linear(16, nn.Unflatten(1, (4, 4))),
            lambda y: y[:, None].expand(-1, 4),
        ),
        (
            "does not fit",
            lambda: linear(6, nn.Unflatten(1, (2, 3))),
            lambda y: torch.randn(len(y), 3, 2),
        ),
        ("set train.loss to model", lambda: ending(lambda s: named(s.mean(), s)), lambda y: y),
        ("must return a tensor", lambda: ending(lambda s: {"a": s, "b": s}), lambda y: y),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(cause, make, label):
    with pytest.raises(InputError, match=cause):
        train(make, *mapped(lambda x, y: (x, label(y))))


def workload(outputs, *targets, **given):
    sites = [(torch.randn(len(y), 6), y) for y in targets]
    settings = DeploymentSettings.of(given)
    return build_workload(settings, lambda: linear(outputs), Datasets(sites, None))


ONE_LABEL, TWO_LABELS = torch.eye(3).repeat(9, 1), 1 - torch.eye(3)


def test_all_sites_decide_and_not_the_largest():
    assert workload(3, ONE_LABEL).learner.objective.function == "cross-entropy"
    assert workload(3, ONE_LABEL, TWO_LABELS).learner.objective.function == "binary-cross-entropy"
    with pytest.raises(InputError, match="one site's targets are all 0 or 1"):
        workload(1, torch.arange(30.0) % 2, torch.rand(9))


def test_a_deployed_site_takes_the_federations_loss_and_does_not_guess_alone():
    published, site = workload(3, TWO_LABELS).first, workload(3, ONE_LABEL)
    assert published.hash in [model.hash for model in site.first_models(lambda: published)]
    with pytest.raises(InputError, match=r"have the owner set train\.loss"):
        site.learner.adopt_objective(site.plain_first, may_guess=False)
    site.learner.adopt_objective(site.plain_first, may_guess=True)
    assert site.learner.objective.function == "cross-entropy"
    site.learner.adopt_objective(published, may_guess=False)
    assert site.learner.objective.function == "binary-cross-entropy"


def test_stored_runs_and_federations_know_a_first_model_as_version_1_packed_it():
    module = linear(1, nn.BatchNorm1d(1).eval(), nn.Sigmoid())
    x, y = CLIENTS[0].tensors
    built = build_workload(DeploymentSettings(), lambda: module, Datasets([(x, y % 2)], None))
    statistics = {"1.running_var": "1.running_mean"}
    layout = replace(built.first.layout, frozen=[], statistics=statistics, objective=None)
    old = Model.of(tensors_of(module), replace(layout, base=None))
    assert (b'\\"format\\": 1' in old.data, b"objective" in old.data) == (True, False)
    stored = {"fingerprints": {"first model": old.hash.hex()}}
    assert built.fingerprints(stored)["first model"] == old.hash.hex() != built.first.hash.hex()
    assert old.hash in [model.hash for model in built.first_models(lambda: old)]


def test_a_sigmoid_is_announced_recorded_and_cut_at_a_half(tmp_path, capsys):
    x, y = TEST.tensors
    rows = [",".join(map(str, [*r, "ny"[c > 1]])) for r, c in zip(x.tolist(), y, strict=True)]
    (table := tmp_path / "t.csv").write_text("\n".join(["a,b,c,d,e,f,ill", *rows]))
    data, out = fl_chain.load_data(table, label="ill", clients=4), tmp_path / "run"
    run = train(linear(1, nn.Sigmoid()), data, None, out=out, progress=True)
    assert "binary-cross-entropy; the outputs are probabilities" in capsys.readouterr().out
    with safetensors.safe_open(out / "model.safetensors", "pt") as file:
        stored = json.loads(file.metadata()["fl_chain"])
    assert (stored["format"], stored["objective"]["probabilities"]) == (2, True)

    outputs = run.model(run.schema.inputs(table))
    expected = ["ny"[is_ill] for is_ill in (outputs[:, 0] > 0.5).tolist()]
    assert 150 < expected.count("y") < 250
    for schema in (run.schema, fl_chain.Schema.load(out)):
        assert schema.predictions(outputs.detach()) == expected
    assert data.schema.predictions(outputs) == expected
    assert data.schema.predictions(outputs.detach().logit()) == expected
    with pytest.raises(InputError, match="logits or probabilities"):
        data.schema.predictions(outputs.detach())
    assert data.schema.predictions(outputs.detach(), probabilities=True) == expected


@pytest.mark.parametrize(
    ("note", "forward", "given"),
    [
        ("no gradient to second.weight, second.bias", lambda m, x: (m.first(x), m.second(x)), {}),
        ("a single number, which the loss leaves", lambda m, x: (m.first(x), x.sum()), {}),
        (
            "must not broadcast",
            lambda m, x: m.first(x)[:, :1],
            {"train.loss": lambda outputs, targets: (outputs - targets).abs().mean()},
        ),
    ],
)
def test_what_a_user_may_not_expect_is_said(note, forward, given, capsys):
    train(Calls(forward), rounds=1, progress=True, **given)
    assert note in capsys.readouterr().out


def test_only_a_run_from_version_1_may_settle_its_loss_as_it_resumes(tmp_path):
    def resume(rounds):
        return train(linear, out=tmp_path, resume=True, rounds=rounds, task="classification")

    train(linear, out=tmp_path, rounds=1)
    with pytest.raises(InputError, match="has task=auto"):
        resume(2)
    summary = json.loads((tmp_path / "summary.json").read_text())
    del summary["settings"]["train.outputs"]
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert len(resume(2).rounds) == 2


def test_a_users_loss_that_teaches_copying_is_kept_and_named(capsys):
    given = {"train.loss": nn.CrossEntropyLoss(), "train.rate": 9, "progress": True}
    data = TOKENS[:, :5], TOKENS[:, :5]
    assert train(Bigram(named), [data] * 3, data, **given).accuracy == 1
    assert "learns to copy" in capsys.readouterr().out


def test_a_stated_classifier_gets_an_accuracy_under_a_regressions_loss():
    given = {"task": "classification", "train.loss": nn.MSELoss()}
    run = train(linear, *mapped(lambda x, y: (x, functional.one_hot(y, 4))), **given)
    assert (run.accuracy > 0.85, run.r2) == (True, None)
