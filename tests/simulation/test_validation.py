"""Validation, the best model and early stopping in a simulation."""

import json
import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fl_chain
from fl_chain import InputError
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.examples import DatasetExamples
from fl_chain.training.validation import held_back
from tests.tallies.tables import write_sites

QUIET = {"progress": False, "private": False}


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    return fl_chain.load_data(write_sites(tmp_path_factory.mktemp("sites")), label="outcome")


def linear(data):
    return lambda: nn.Linear(*data.schema.input_shape, data.schema.outputs)


def overfitting(sites=6):
    """Few rows of many features, of which one matters a little."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(sites, 100, 300, generator=generator)
    labels = (inputs[..., 0] + torch.randn(sites, 100, generator=generator) > 0).long()
    return [TensorDataset(*own) for own in zip(inputs, labels, strict=True)]


def wide():
    return nn.Sequential(nn.Linear(300, 8), nn.ReLU(), nn.Linear(8, 2))


def test_the_readmes_recipe_finds_a_rare_illness(hospitals, capsys):
    run = fl_chain.simulate(linear(hospitals), hospitals, rounds=10)
    assert "validation: balanced accuracy" in capsys.readouterr().out
    assert hospitals.schema.classes == ["ill", "well"]
    assert run.threshold > 0.9
    assert run.balanced_accuracy > 0.7
    assert run.recall > 0.6

    plain = fl_chain.simulate(linear(hospitals), hospitals, rounds=10, **QUIET)
    assert [r.validation for r in plain.rounds] == [r.validation for r in run.rounds]
    unvalidated = fl_chain.simulate(linear(hospitals), hospitals, rounds=10, validation=0, **QUIET)
    assert unvalidated.recall < 0.1
    assert unvalidated.best_model is unvalidated.rounds[-1].validation is None


def test_a_run_stops_when_its_patience_is_out_and_keeps_the_best_model(tmp_path):
    options = {"rounds": 200, "out": tmp_path, "train": {"epochs": 2}, **QUIET}
    run = fl_chain.simulate(wide, overfitting(), stop={"patience": 3}, **options)
    assert 1 < run.best_round == len(run.rounds) - 3
    losses = [record.validation.scores.loss for record in run.rounds]
    assert losses[run.best_round - 1] < losses[-1]
    best = load_file(tmp_path / "best.safetensors")
    assert all(best[name].equal(own) for name, own in run.best_model.state_dict().items())
    assert not any(best[name].equal(own) for name, own in run.model.state_dict().items())
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["best"]["model_hash"] == run.rounds[run.best_round - 1].model_hash

    again = fl_chain.simulate(wide, overfitting(), stop={"patience": 3}, resume=True, **options)
    assert (again.model_hash, again.best_round) == (run.model_hash, run.best_round)
    longer = fl_chain.simulate(wide, overfitting(), stop={"patience": 5}, resume=True, **options)
    assert len(longer.rounds) == longer.best_round + 5


@pytest.mark.parametrize("private", [True, False])
def test_a_resumed_run_with_drawn_clients_and_a_frozen_base_validates_alike(tmp_path, private):
    def make():
        model = wide()
        model[0].requires_grad_(False)
        return model

    def play(rounds, name, resume=False):
        options = {"out": tmp_path / name, "resume": resume, "private": private, "progress": False}
        return fl_chain.simulate(
            make, overfitting(8), rounds=rounds, invited=7, validation=0.3, **options
        )

    whole, _, resumed = play(6, "whole"), play(3, "parts"), play(6, "parts", resume=True)
    assert [r.validation for r in resumed.rounds] == [r.validation for r in whole.rounds]
    assert {record.validation.pooled for record in whole.rounds} == {True, False}
    files = [(tmp_path / name / "best.safetensors").read_bytes() for name in ("whole", "parts")]
    assert files[0] == files[1]
    make().load_state_dict(load_file(tmp_path / "parts" / "best.safetensors"))


def test_attackers_who_vote_against_their_rows_do_not_keep_a_bad_model(hospitals):
    attack = {"name": "sign-flip", "fraction": 0.17}
    run = fl_chain.simulate(linear(hospitals), hospitals, rounds=6, attack=attack, **QUIET)
    assert (len(run.attackers), run.best_round) == (1, 6)


def test_the_best_model_can_go_by_a_score_of_ones_own():
    def evaluate(model, dataset):
        return {"size": model[2].weight.abs().sum()}

    options = {"rounds": 5, "train": {"evaluate": evaluate}, **QUIET}
    best = {}
    for goal in ("min", "max"):
        run = fl_chain.simulate(
            wide, overfitting(), stop={"metric": "size", "goal": goal}, **options
        )
        sizes = [record.validation.scores.metrics["size"] for record in run.rounds]
        best[goal] = run.best_round
        assert run.best_round - 1 == (np.argmin(sizes) if goal == "min" else np.argmax(sizes))
    assert best["min"] != best["max"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"stop": {"metric": "r2"}}, "give only accuracy, auc, loss"),
        ({"stop": {"metric": "f1"}}, "set stop.goal to min or max"),
        ({"stop": {"metric": "AUC", "goal": "min"}}, "would choose the worst auc"),
        ({"stop": {"patience": 2}, "validation": 0}, "validation is 0"),
        ({"stop": {"patience": 2}, "validation": 1e-4}, "needs 4 sites that keep rows back"),
        ({"validation": 0.2, "privacy": {"epsilon": 8}}, "set tallies=scores"),
        ({"validation": 0.9}, "validation cannot be 0.9"),
    ],
)
def test_settings_that_could_not_work_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        fl_chain.simulate(wide, overfitting(), **settings, **QUIET)


def test_a_privacy_budget_turns_validation_off_unless_it_is_allowed(hospitals):
    options = {"rounds": 1, "privacy": {"epsilon": 8}, **QUIET}
    assert fl_chain.simulate(linear(hospitals), hospitals, **options).best_round is None
    assert fl_chain.simulate(linear(hospitals), hospitals, tallies="scores", **options).best_round


def test_each_class_gives_its_part_of_the_rows_that_are_kept_back():
    labels = torch.cat([torch.zeros(980), torch.ones(20)]).long()
    examples = DatasetExamples(TensorDataset(torch.arange(1000), labels), "")
    for site in range(20):
        kept, held = held_back(examples, 0.15, Schema(classes=["a", "b"], shape=(1,)), [0, site])
        assert held.tensors[1].bincount().tolist() == [147, 3]
        assert sorted(torch.cat([kept.tensors[0], held.tensors[0]]).tolist()) == list(range(1000))


def test_a_file_in_other_units_is_named_and_no_other(tmp_path, caplog):
    data = fl_chain.load_data(write_sites(tmp_path, in_pounds=0), label="outcome")
    with caplog.at_level(logging.WARNING):
        fl_chain.simulate(linear(data), data, rounds=1, **QUIET)
    (said,) = [message for message in caplog.messages if "other units" in message]
    assert "client0.csv: the column 'weight' is 1" in said
