"""FedProx, and the learning rate by round."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from fl_chain import InputError
from fl_chain.deployment.settings import DeploymentSettings
from fl_chain.learning.privacy.account import PrivacyAccount
from tests.learning.toys import CLIENTS, train


def linear():
    return nn.Linear(6, 4)


def fedprox(module, data, make_optimiser, rates, mu):
    """Three full batches a round, with the proximal term written into the loss."""
    module, (inputs, labels) = copy.deepcopy(module), data
    for rate in rates:
        start = [parameter.detach().clone() for parameter in module.parameters()]
        optimiser = make_optimiser(module.parameters(), rate)
        for _ in range(3):
            optimiser.zero_grad()
            gaps = [(p - s).square().sum() for p, s in zip(module.parameters(), start, strict=True)]
            (nn.functional.cross_entropy(module(inputs), labels) + mu / 2 * sum(gaps)).backward()
            optimiser.step()
    return module


def three_rounds(start, data, **given):
    recipe = {"rate": 0.2, "epochs": 3, "batch": 129, "proximal": 2, "schedule": "linear"}
    settings = {f"train.{key}": value for key, value in recipe.items()} | given
    settings["server.momentum"] = 0
    return train(start, [data] * 3, None, rounds=3, rule="fedavg", **settings).model


@pytest.mark.parametrize(
    ("given", "optimiser"),
    [
        ({}, torch.optim.SGD),
        ({"train.momentum": 0.5}, partial(torch.optim.SGD, momentum=0.5)),
        ({"train.optimiser": "adamw"}, torch.optim.AdamW),
        ({"train.optimiser": "torch.optim:Adagrad"}, torch.optim.Adagrad),
        ({"privacy.epsilon": 1, "privacy.clip": 1e3}, torch.optim.SGD),
    ],
)
def test_both_are_those_of_a_plain_loop(given, optimiser, monkeypatch):
    monkeypatch.setattr(PrivacyAccount, "charge", lambda *_: 0)  # DP-SGD without its noise
    torch.manual_seed(0)
    start, data = linear(), CLIENTS[0].tensors
    expected = fedprox(start, data, optimiser, [0.2, 0.4 / 3, 0.2 / 3], 2)
    assert torch.allclose(three_rounds(start, data, **given).weight, expected.weight, atol=1e-4)


def test_fedprox_holds_back_an_optimiser_of_sparse_gradients():
    start, labels = nn.Embedding(5, 4, sparse=True), CLIENTS[0].tensors[1]
    given = {"train.optimiser": "torch.optim:SparseAdam"}
    free, held = (
        three_rounds(start, (labels, labels), **given, **{"train.proximal": mu}).weight
        - start.weight
        for mu in (0, 5)
    )
    assert 0 < held.norm() < free.norm() / 2
    assert not held[4].any()


@pytest.mark.parametrize(
    ("given", "factors"),
    [
        ({"schedule": "Constant"}, [1, 1, 1, 1]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({"schedule": "linear", "horizon": 2}, [1, 0.5, 0.5, 0.5]),
        ({"schedule": lambda number, rounds: number / rounds}, [0.25, 0.5, 0.75, 1]),
    ],
)
def test_a_training_function_gets_both_in_its_third_argument(given, factors):
    seen = {}

    def own(net, rows, options):
        seen[options["round"]] = options["rate"], options["proximal"]
        nn.init.normal_(net.weight)

    train(linear, train={"function": own, "rate": 2, "proximal": 0.3, **given})
    assert list(seen.values()) == [(pytest.approx(2 * f, abs=1e-5), 0.3) for f in factors]


@pytest.mark.parametrize("method", ["spread", "least-norm", "step-by-step", "mixed"])
def test_a_mark_owner_trains_with_both(method):
    marks = {"owners": 2, "method": method, "triggers": 4}
    run = train(linear, watermark=marks, train={"proximal": 0.1, "schedule": "cosine"})
    assert (run.rounds[-1].absent, run.accuracy > 0.8, len(run.owners)) == ([], True, 2)


class Flower:
    fit = get_parameters = lambda *_: []


@pytest.mark.parametrize(
    ("cause", "recipe", "clients"),
    [
        ("greater than or equal to 0", {"proximal": -1}, CLIENTS),
        ("use constant, cosine, linear or module:function", {"schedule": "step"}, CLIENTS),
        ("does nothing without train.schedule", {"horizon": 3}, CLIENTS),
        ("is 0.0 in round 4", {"schedule": lambda number, rounds: 1 - number / rounds}, CLIENTS),
        ("the round and the count of rounds", {"schedule": lambda number: 1}, CLIENTS),
        ("third argument", {"proximal": 1, "function": lambda net, rows, epochs=1: 0}, CLIENTS),
        ("must take the model, a dataset", {"function": lambda net: 0}, CLIENTS),
        ("train.schedule cannot reach a Flower", {"schedule": "linear"}, [Flower()] * 3),
    ],
)
def test_what_cannot_apply_is_refused(cause, recipe, clients):
    with pytest.raises(InputError, match=cause):
        train(linear, clients, train=recipe)


def agreed(**given):
    settings = DeploymentSettings.of(given).agreed().items()
    return {key: value for key, value in settings if key.startswith("train.") and value is not None}


def test_at_their_defaults_the_chain_holds_the_settings_of_version_1():
    names = ["optimiser", "rate", "momentum", "weight_decay", "batch", "epochs", "loss"]
    assert set(agreed(train={"proximal": 0, "schedule": "constant"})) == {
        f"train.{name}" for name in names
    }
    assert agreed(train={"proximal": 0.5})["train.proximal"] == 0.5


def test_the_chain_holds_the_horizon_of_a_schedule():
    assert agreed(rounds=7, train={"schedule": "cosine"})["train.horizon"] == 7
    fixed = {"schedule": "cosine", "horizon": 5}
    assert agreed(rounds=7, train=fixed) == agreed(rounds=9, train=fixed)


def test_a_resumed_run_with_more_rounds_says_what_becomes_of_its_schedule(tmp_path):
    def run(rounds, horizon=None, **given):
        return train(
            linear, rounds=rounds, train={"schedule": "linear", "horizon": horizon}, **given
        )

    run(2, out=tmp_path)
    with pytest.raises(InputError, match=r"train\.horizon to 2 to keep it, or to 3 to stretch"):
        run(3, out=tmp_path, resume=True)
    assert run(3, 2, out=tmp_path, resume=True).model_hash == run(3, 2).model_hash
    assert run(4, 4, out=tmp_path, resume=True).model_hash != run(4, 2).model_hash
