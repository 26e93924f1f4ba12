"""No client's data reaches the first model, whatever a trial batch does to the module."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.lazy import LazyModuleMixin

from fl_chain import InputError
from fl_chain.config.recipe import Recipe
from fl_chain.config.settings import Settings
from fl_chain.learning.first_model import pack_first_model
from fl_chain.learning.learner import Learner
from fl_chain.learning.randomness import secret, seeded
from fl_chain.training.datasets import Datasets
from fl_chain.training.workload import build_workload
from tests.learning.toys import CLIENTS, TEST, Calls, mapped, train


class ActNorm(nn.Module):
    """Centres its inputs by its first batch."""

    def __init__(self, kind="parameter", flag="buffer", when=(True, False)):
        super().__init__()
        self.when = when
        if kind == "buffer":
            self.register_buffer("shift", torch.zeros(6))
        else:
            self.shift = nn.Parameter(torch.zeros(6), requires_grad=kind == "parameter")
        if flag == "buffer":
            self.register_buffer("ready", torch.tensor(False))
        else:
            self.ready = False

    def forward(self, x):
        if not self.ready and self.training in self.when:
            self.shift.data.copy_(-x.mean(0))
            self.ready |= True
        return x + self.shift


class LazyShift(LazyModuleMixin, nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.UninitializedParameter()

    def initialize_parameters(self, x):
        if self.has_uninitialized_params():
            self.shift.materialize(x.shape[1:])
            self.shift.data.copy_(-x.mean(0))

    def forward(self, x):
        return x + self.shift


def before_a_head(layer=ActNorm, head=lambda: nn.Linear(6, 4), **given):
    return lambda: nn.Sequential(layer(**given), head())


MODULES = {
    "parameter": before_a_head(),
    "only in training": before_a_head(when=[True]),
    "frozen": before_a_head(kind="frozen"),
    "frozen, in training": before_a_head(kind="frozen", when=[True]),
    "buffer": before_a_head(kind="buffer"),
    "flag as an attribute": before_a_head(flag="attribute"),
    "before a lazy layer": before_a_head(head=lambda: nn.LazyLinear(4), flag="attribute"),
    "lazy": before_a_head(LazyShift),
}
RECIPES = {
    "built-in": {},
    "step": {"step": lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1])},
    "function": {"function": lambda model, dataset: None},
}


def workload(make, offset=0, **recipe):
    data = Datasets(*mapped(lambda x, y: (x + offset, y)))
    return build_workload(Settings.of({"train": recipe}), make, data)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", MODULES)
def test_sites_with_other_data_make_the_same_first_model(name, recipe):
    with secret():
        deployed = workload(MODULES[name], 5, **RECIPES[recipe])
    simulated = workload(MODULES[name], **RECIPES[recipe])
    assert deployed.first.hash == simulated.first.hash
    assert simulated.whole(simulated.first).tensors["0.shift"].any() == (name == "lazy")


@pytest.mark.parametrize("name", ["parameter", "only in training", "before a lazy layer"])
def test_such_a_layer_trains_from_its_built_values_and_never_starts_anew(name, caplog):
    def started():
        module = MODULES[name]()
        module[0].ready |= True
        return module

    run = train(MODULES[name], rounds=2)
    assert "sets 0.shift from its first batch" in caplog.text
    assert run.model_hash == train(started, rounds=2).model_hash


def test_a_buffer_that_a_first_batch_sets_is_warned_of_and_running_statistics_are_not():
    (warning,) = workload(MODULES["buffer"]).warnings
    assert "sets 0.shift from its first batch" in warning
    assert not workload(before_a_head(lambda: nn.BatchNorm1d(6))).warnings


def test_no_client_starts_the_layer_in_the_model_of_an_owner_without_data():
    with seeded(0):
        owners = pack_first_model(Learner(before_a_head()(), Recipe()), None).model
    built = workload(before_a_head(), 5, rate=1e-6)
    assert not owners.tensors["0.ready"]
    assert abs(built.sites[0].train(owners, 1)).max() < 1e-3


def test_data_written_to_a_large_frozen_tensor_is_refused():
    def make():
        table = nn.Embedding(20_000, 6, max_norm=0.1).requires_grad_(False)
        return nn.Sequential(table, nn.Linear(6, 4))

    with pytest.raises(InputError, match=r"writes to its 0\.weight"):
        train(make, *mapped(lambda x, y: (y, y)))


def test_dp_sgd_refuses_a_write_that_torch_does_not_count():
    with pytest.raises(InputError, match=r"writes to its 0\.shift"):
        train(before_a_head(kind="buffer", flag="attribute"), privacy={"epsilon": 1})


@pytest.mark.parametrize("name", ["parameter", "only in training", "lazy"])
def test_a_run_of_version_1_whose_first_model_held_data_resumes(name, tmp_path):
    def resume(make, rounds):
        return train(make, CLIENTS, TEST, out=tmp_path, rounds=rounds, resume=True)

    train(MODULES[name], out=tmp_path, rounds=1)
    summary = json.loads((path := tmp_path / "summary.json").read_text())
    summary["fingerprints"]["first model"] = "0" * 64
    path.write_text(json.dumps(summary))
    with pytest.raises(InputError, match="another first model"):
        resume(MODULES[name], 2)
    del summary["settings"]["train.outputs"]  # as version 1 had no such setting
    path.write_text(json.dumps(summary))
    assert [len(resume(MODULES[name], rounds).rounds) for rounds in (2, 3)] == [2, 3]
    with pytest.raises(InputError, match="another model as built"):
        resume(before_a_head(flag="attribute"), 4)


def test_a_quiet_run_logs_likely_faults_and_nothing_else(caplog, capsys):
    train(Calls(lambda module, x: module.first(x)), rounds=1)
    (record,) = caplog.records
    assert (record.levelname, capsys.readouterr().out) == ("WARNING", "")
    assert "no gradient to second.weight, second.bias" in record.message
