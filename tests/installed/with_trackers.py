"""The setting `track`, against TensorBoard and MLflow themselves and on local files alone.
test_installed.py runs this in an environment that has them."""

import json
import os
import shutil

import numpy as np
import pytest
from torch import nn
from typer.testing import CliRunner

import fl_chain
from fl_chain.cli import app

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

DATA = np.eye(2, dtype=np.float32).repeat(20, 0), np.arange(40) // 20


@pytest.fixture(scope="module", autouse=True)
def store(tmp_path_factory):
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(**given):
    return fl_chain.simulate(
        lambda: nn.Linear(2, 2), [DATA] * 3, DATA, private=False, progress=False, **given
    )


def in_tensorboard(run, name):
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(name)]


def mlflow_run(run):
    return mlflow.get_run(json.loads((run / "mlflow.json").read_text())["run_id"])


def in_mlflow(run, name):
    history = mlflow.MlflowClient().get_metric_history(mlflow_run(run).info.run_id, name)
    return sorted((metric.step, metric.value) for metric in history)


def assert_each_round_once(run, read, count):
    rounds = json.loads((run / "summary.json").read_text())["rounds"]
    assert len(rounds) == count
    assert read(run, "loss") == [(entry["round"], pytest.approx(entry["loss"])) for entry in rounds]


def test_a_resumed_run_may_change_its_trackers_and_each_gets_every_round_once(tmp_path):
    np.savez("data.npz", x=DATA[0], y=DATA[1])

    def simulate(*arguments):
        done = CliRunner().invoke(
            app, ["simulate", "--out=run", *arguments], catch_exceptions=False
        )
        return done.stdout

    first = ["data.source=data.npz", "clients=3", "private=false", "rounds=2", "track=TensorBoard"]
    assert "tensorboard --logdir run/tensorboard" in simulate(*(f"--set={s}" for s in first))
    simulate("--resume", "--set=rounds=3", "--set=track=none")
    assert len(in_tensorboard(tmp_path / "run", "loss")) == 2
    simulate("--resume", "--set=rounds=4", "--set=track=mlflow,tensorboard")
    simulate("--resume", "--set=rounds=5")
    for read in (in_tensorboard, in_mlflow):
        assert_each_round_once(tmp_path / "run", read, 5)
    logged = mlflow_run(tmp_path / "run")
    assert (logged.info.status, logged.data.params["clients"]) == ("FINISHED", "3")


def test_a_run_within_the_users_own_is_its_child_and_leaves_it_active(tmp_path):
    own = {"evaluate": lambda model, dataset: {"top@1": 0.25}}
    with mlflow.start_run() as parent:
        train(rounds=1, out="run", track=["mlflow", "tensorboard"], train=own)
        assert mlflow.active_run().info.run_id == parent.info.run_id
    run = tmp_path / "run"
    assert mlflow_run(run).data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert in_mlflow(run, "metrics/top_1") == in_tensorboard(run, "metrics/top@1") == [(1, 0.25)]


def test_a_failed_run_says_so_and_what_a_tracker_has_lost_is_logged_again(tmp_path):
    given, run = {"out": "run", "track": "mlflow,tensorboard", "rounds": 2}, tmp_path / "run"
    with pytest.raises(ZeroDivisionError):
        train(on_round=lambda record: 1 / 0, **given)
    assert mlflow_run(run).info.status == "FAILED"
    (run / "mlflow.json").write_text(json.dumps({"format": 1, "run_id": "0" * 32}))
    shutil.rmtree(run / "tensorboard")
    train(resume=True, **given)
    for read in (in_tensorboard, in_mlflow):
        assert_each_round_once(run, read, 2)


def test_training_goes_on_while_the_store_refuses(tmp_path, caplog):
    client, run = mlflow.MlflowClient(), tmp_path / "run"
    actions = {1: client.delete_run, 2: client.restore_run, 3: client.get_run}
    train(
        rounds=3,
        out=run,
        track="mlflow",
        on_round=lambda record: actions[record.round](mlflow_run(run).info.run_id),
    )
    assert "mlflow failed" in caplog.text
    assert_each_round_once(run, in_mlflow, 3)


def test_without_a_run_folder_the_events_go_under_runs(tmp_path):
    loss = train(rounds=1, track="tensorboard").loss
    (folder,) = (tmp_path / "runs").iterdir()
    assert in_tensorboard(folder, "loss") == [(1, pytest.approx(loss))]
