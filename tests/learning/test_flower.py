"""Flower clients, as far as they need no flwr. The rest is in tests/installed/."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import fl_chain
from fl_chain.config.settings import Settings
from fl_chain.deployment.settings import DeploymentSettings, check_local
from fl_chain.errors import InputError, SetupError
from fl_chain.learning.flower.arrays import first_model
from fl_chain.learning.flower.folder import AppFolder
from fl_chain.training.workload import load_workload

QUICK = {"private": False, "progress": False, "rounds": 1}
APP = """
[tool.flwr.app.components]
clientapp = "client:app"
[tool.flwr.app.config]
Local-Epochs = 1
train.lr = 0.1
"""


class Client:
    def __init__(self, id_):
        self.id = int(id_)

    def get_parameters(self, config):
        return [np.zeros(2)]

    def fit(self, parameters, config):
        return [parameters[0] + 1], 10 * self.id + config["server_round"], {}

    def evaluate(self, parameters, config):
        if self.id > 1:
            raise KeyError("steps")
        metrics = {"f1": torch.tensor(self.id), "recall": [1, self.id], "site": "north"}
        return 4.0 * self.id, 1 + 2 * self.id, metrics | {"accuracy": [0.5, np.nan][self.id]}


def test_own_metrics_are_kept_and_failures_of_evaluate_are_reported(caplog):
    run = fl_chain.simulate(None, [Client(n) for n in range(4)], **QUICK)
    assert (run.loss, run.accuracy) == (3, 0.5)
    assert run.metrics == {"f1": 0.75, "recall[0]": 1, "recall[1]": 0.75, "evaluate_failures": 2}
    assert "evaluate failed for client 2, client 3: KeyError: 'steps'" in caplog.text


def test_a_site_has_the_count_of_examples_of_its_last_training():
    workload = load_workload(Settings.of({"flower.client": Client}), 3)
    (site,) = workload.sites
    assert site.examples_reported is None
    site.train(workload.first, 2)
    assert site.examples_reported == 32


def test_flower_client_is_a_keyword_of_simulate():
    run = fl_chain.simulate(None, [], clients=3, flower={"client": Client}, **QUICK)
    assert (run.clients, run.model[0].tolist()) == (3, pytest.approx([1, 1]))
    with pytest.raises(InputError, match="client_datasets must be"):
        fl_chain.simulate(None, [Client(0)] * 3, flower={"client": Client}, **QUICK)


def test_settings_that_cannot_reach_the_clients_are_named():
    settings = Settings.of({"flower.client": Client, "train.epochs": 3, "data.source": "a.csv"})
    assert "do not get train.epochs, data.source" in load_workload(settings).warnings[0]


def test_telemetry_is_off_before_the_users_code_runs(monkeypatch):
    monkeypatch.delenv("FLWR_TELEMETRY_ENABLED", raising=False)
    settings = Settings.of(
        {"flower.client": lambda _: Client(os.environ["FLWR_TELEMETRY_ENABLED"])}
    )
    assert load_workload(settings, 1).sites[0].client.id == 0


def test_named_running_statistics_are_found_by_their_names():
    ones = np.ones(2)
    model, _ = first_model({"norm.running_var": ones, "w": ones, "norm.running_mean": ones})
    assert model.layout.statistics == {"norm.running_var": "norm.running_mean"}


def test_a_folders_run_configuration_takes_only_its_own_keys(tmp_path):
    (tmp_path / "pyproject.toml").write_text(APP)
    assert AppFolder.read(tmp_path, {"train.lr": 2}).config == {"Local-Epochs": 1, "train.lr": 2}
    with pytest.raises(InputError, match=r"flower.config.lr is not in .* Local-Epochs, train.lr"):
        AppFolder.read(tmp_path, {"lr": 2})


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "has a pyproject.toml"), ("[project]", "has no clientapp"), ("[", "not valid TOML")],
)
def test_a_folder_that_is_no_app_is_refused(tmp_path, text, cause):
    if text:
        (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_workload(Settings.of({"flower.client": tmp_path}))


@pytest.mark.skipif(find_spec("flwr") is not None, reason="flwr is installed")
def test_an_app_without_flwr_names_the_extra():
    with pytest.raises(SetupError, match="install the extra `flower`"):
        load_workload(Settings.of({"flower.client": "examples/flower_pytorch"}))


def test_a_deployed_client_sets_its_own_node_configuration():
    own = {"flower.node.Data-Path": "ward.csv"}
    check_local([own])
    settings = DeploymentSettings.of(own)
    assert settings.flower.node == {"Data-Path": "ward.csv"}
    assert settings.agreed() == DeploymentSettings().agreed()
