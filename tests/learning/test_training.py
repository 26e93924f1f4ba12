"""Tasks, losses, scores, datasets of any form, and users' own training."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from fl_chain import InputError, RoundFailed
from fl_chain.learning.reading import Reading
from fl_chain.learning.scores import Scorer
from tests.learning.toys import CLIENTS, TEST, blobs, mapped, train


def linear(outputs=4):
    return lambda: nn.Linear(6, outputs)


@pytest.mark.parametrize("loss", ["auto", "mse", "mae", "huber", nn.MSELoss()])
def test_a_regression_reports_r2_and_never_broadcasts(loss):
    clients, test = mapped(lambda x, _: (x, x @ torch.arange(6.0) / 10))
    run = train(linear(1), clients, test, rounds=8, **{"train.loss": loss, "train.rate": 0.03})
    missed = (run.model(test[0])[:, 0] - test[1]).square().mean()
    assert run.r2 == pytest.approx(1 - missed.item() / test[1].var(correction=0).item(), abs=1e-5)
    assert (run.r2 > 0.95, run.accuracy, run.auc) == (True, None, None)


@pytest.mark.parametrize(
    ("make", "label", "loss"),
    [
        (linear(1), lambda y: (y > 1).long(), "auto"),
        (linear(1), lambda y: (y > 1).float()[:, None], "binary-cross-entropy"),
        (
            lambda: nn.Sequential(nn.Linear(6, 1), nn.Sigmoid(), nn.Flatten(0)),
            lambda y: y > 1,
            "auto",
        ),
        (linear(2), lambda y: torch.stack([y > 1, y % 2 == 1], 1), "auto"),
        (linear(), lambda y: torch.eye(4)[y], "auto"),
        (linear(), lambda y: y.double()[:, None], "auto"),
        (lambda: nn.Sequential(nn.Linear(6, 4), nn.LogSoftmax(1)), lambda y: y, "torch.nn:NLLLoss"),
    ],
)
def test_classes_in_any_form(make, label, loss):
    run = train(make, *mapped(lambda x, y: (x, label(y))), **{"train.loss": loss})
    assert (run.accuracy > 0.85, run.auc > 0.93, run.loss < 0.4) == (True, True, True)


def test_auc_counts_every_pair_and_a_tie_as_half(rng):
    scores, labels = torch.tensor(rng.integers(5, size=(60, 1))).float(), torch.arange(60) % 2
    gaps = scores[labels == 1] - scores[labels == 0].T
    scorer = Scorer(Reading("yes-or-no", 2))
    for batch in zip(scores.split(7), labels.split(7), strict=True):
        scorer.add(*batch)
    assert scorer.evaluation().scores.auc == pytest.approx((gaps.sign().mean().item() + 1) / 2)


class Tagger(nn.Module):
    """Takes keywords and returns `logits` with the classes last, as transformers do."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, 4, sparse=True)

    def forward(self, tokens, mask):
        return SimpleNamespace(logits=self.embed(tokens) * mask[..., None])


@pytest.mark.parametrize("as_dictionary", [True, False])
def test_several_inputs_and_padded_sequences(as_dictionary):
    def rows(_, y):
        parts = [
            (t, torch.ones(3), torch.cat([t[:2], torch.tensor([-100])]))
            for t in y[:120].view(-1, 3)
        ]
        return [
            dict(zip(("tokens", "mask", "labels"), p, strict=True)) if as_dictionary else p
            for p in parts
        ]

    assert train(Tagger, *mapped(rows), train={"optimiser": "Adam", "rate": 0.5}).accuracy == 1


class Stream(IterableDataset):
    def __init__(self, *arrays):
        self.arrays = arrays

    def __iter__(self):
        return zip(*self.arrays, strict=True)


def test_streams_and_arrays_give_the_same_model_as_tensors():
    forms = [Stream, lambda x, y: (x.double().numpy(), y.int().numpy())]
    assert {train(linear(), *mapped(form)).model_hash for form in forms} == {
        train(linear()).model_hash
    }
    with pytest.raises(InputError, match="is a DataLoader: pass its dataset"):
        train(linear(), list(map(DataLoader, CLIENTS)))


def test_momentum_and_decay_are_torchs():
    start, (inputs, labels) = nn.Linear(6, 4), CLIENTS[0].tensors
    recipe = {"rate": 0.2, "momentum": 0.9, "weight_decay": 0.1, "epochs": 3, "batch": 129}
    run = train(start, [CLIENTS[0]] * 3, rounds=1, rule="fedavg", train=recipe)
    optimiser = torch.optim.SGD(start.parameters(), 0.2, momentum=0.9, weight_decay=0.1)
    for _ in range(3):
        optimiser.zero_grad()
        nn.functional.cross_entropy(start(inputs), labels).backward()
        optimiser.step()
    assert torch.allclose(run.model.weight, start.weight, atol=1e-5)


def own_training(model, dataset, config):
    optimiser = torch.optim.SGD(model.parameters(), config["rate"] / config["round"])
    for inputs, labels in DataLoader(dataset, 16, shuffle=True):
        optimiser.zero_grad()
        noise = np.random.rand() * random.random() / 100
        nn.functional.cross_entropy(model(inputs + noise), labels).backward()
        optimiser.step()


def test_a_users_own_training_is_seeded_and_can_be_attacked():
    first, second = (train(linear(), train=own_training) for _ in range(2))
    assert first.model_hash == second.model_hash != train(linear()).model_hash
    assert first.accuracy > 0.85
    attacked = train(linear(), train=own_training, attack={"name": "label-flip", "fraction": 0.25})
    assert attacked.rounds[0].flagged == attacked.attackers


def test_training_that_thaws_a_frozen_weight_is_refused_not_dropped():
    def make():
        return nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 4).requires_grad_(False))

    with pytest.raises(RoundFailed, match=r"training changed 1\.weight, which .* has frozen"):
        train(make, train=lambda model, _: nn.init.ones_(model[1].weight))


def test_a_fault_in_the_users_training_keeps_its_traceback():
    with pytest.raises(RoundFailed, match="its training raised ZeroDivisionError") as failure:
        train(linear(), train=lambda *_: 1 / 0)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)


def test_clients_in_trouble_are_told_and_the_round_goes_on(capsys):
    inputs, labels = blobs(200, 0).tensors
    troubled = [(inputs[:, :5], labels), (inputs * 1e30, labels), blobs(0, 0), (inputs, labels + 1)]
    run = train(linear(), troubled + CLIENTS, TEST, private=True, progress=True)
    causes = ["cannot take", "diverged", "its data is empty", "has the class 4"]
    for client, cause in enumerate(causes):
        assert cause in run.rounds[-1].reasons[client]
    assert (run.rounds[-1].absent, run.accuracy > 0.85) == ([0, 1, 2, 3], True)
    assert "client 2: its data is empty" in capsys.readouterr().out
