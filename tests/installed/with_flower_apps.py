"""Flower's apps. Run by test_installed.py, in an environment that has the real flwr."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr import server as older
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.serverapp import ServerApp, strategy

import fl_chain
from fl_chain.config.settings import Settings
from fl_chain.errors import InputError
from fl_chain.learning.flower.state import StateFolder
from fl_chain.training.workload import load_workload

EXAMPLES = Path("examples").resolve()
PLAIN = {"private": False, "progress": False, "rule": "mean", "server": {"momentum": 0}}
PYPROJECT = """
[tool.flwr.app.components]
clientapp = "made_by_test:client"
serverapp = "made_by_test:server"
[tool.flwr.app.config]
lr = 1.0
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Makes an app's folder whose components are the given objects."""

    def make(client, server):
        module = type(sys)("made_by_test")
        module.client, module.server, module.__file__ = client, server, None
        monkeypatch.setitem(sys.modules, "made_by_test", module)
        (tmp_path / "pyproject.toml").write_text(PYPROJECT)
        return tmp_path

    return make


def run(client, model=None, config=None, **settings):
    flower = {"client": client, "config": config or {}}
    return fl_chain.simulate(model, [], flower=flower, **{"clients": 3, **PLAIN, **settings})


def reply(message, arrays=None, **metrics):
    content = RecordDict({"metrics": MetricRecord({"num-examples": 10, **metrics})})
    if arrays is not None:
        content["arrays"] = ArrayRecord(arrays)
    return Message(content, reply_to=message)


def count_call(context):
    """Counts this client's trainings in its state."""
    record = context.state.config_records.setdefault("own", ConfigRecord({"calls": 0}))
    record["calls"] += 1
    return record["calls"]


def stepper():
    """A `ClientApp` that adds the rate times the count of its trainings to every value."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        step = message.content["config"].pop("lr") * count_call(context)
        state = message.content["arrays"].to_torch_state_dict()
        return reply(message, {key: value + step for key, value in reversed(state.items())})

    return app


def server(chosen=strategy.FedAvg, **arguments):
    app = ServerApp()

    @app.main()
    def main(grid, context):
        first = ArrayRecord({"z": torch.zeros(2), "a": torch.rand(1)})
        config = ConfigRecord({"lr": context.run_config["lr"]})
        chosen().start(grid, first, 3, train_config=config, **arguments)
        raise AssertionError("what follows start is not run")

    return app


class Halving(strategy.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] /= 2
        return super().configure_train(server_round, arrays, config, grid)


class Counter(NumPyClient):
    def __init__(self, context):
        self.context = context

    def get_parameters(self, config):
        return [np.zeros(2)]

    def fit(self, parameters, config):
        return [parameters[0] + config["lr"] * count_call(self.context)], 10, {}

    def evaluate(self, parameters, config):
        return 2.0, 10, {"id": self.context.node_config["partition-id"]}


def client_fn(ctx: Context):
    return Counter(ctx).to_client()


def test_the_pytorch_example_learns_through_the_private_protocol():
    flower = {"client": EXAMPLES / "flower_pytorch"}
    done = fl_chain.simulate(None, [], clients=6, flower=flower, progress=False)
    from spirals.task import scores, spirals

    state = {name: torch.from_numpy(array) for name, array in done.model.items()}
    assert done.accuracy == scores(state, *spirals(0, 1000))["accuracy"] > 0.9
    assert (len(done.rounds), done.metrics["clients_accuracy"] > 0.9) == (8, True)


def test_the_sklearn_example_learns():
    done = run(EXAMPLES / "flower_sklearn", clients=6)
    assert min(done.accuracy, done.metrics["f1"]) > 0.9
    assert [array.shape for array in done.model] == [(10, 64), (10,)]


def test_a_server_app_gives_the_arrays_the_config_and_the_rounds(folder):
    done = run(folder(stepper(), server()), config={"lr": 2})
    assert list(done.model) == ["z", "a"]
    assert done.model["z"] == pytest.approx(2 * (1 + 2 + 3))
    assert (done.loss, done.metrics) == (None, {})


def test_a_resumed_run_has_the_strategys_and_the_clients_state(folder, tmp_path):
    app, out = folder(stepper(), server(Halving)), tmp_path / "run"
    whole = run(app)
    assert whole.model["z"][0] == pytest.approx(1 / 2 + 2 / 4 + 3 / 8)
    run(app, rounds=2, out=out)
    # As if it were killed after round 3's training, before that round was stored.
    shutil.copytree(out, later := tmp_path / "later")
    run(app, out=later, resume=True)
    shutil.copytree(later / "secrets", out / "secrets", dirs_exist_ok=True)
    assert run(app, out=out, resume=True).model_hash == whole.model_hash

    (out / "secrets/flower-0/3.state").write_bytes(b"other")
    with pytest.raises(InputError, match="is not a Flower client's state"):
        run(app, rounds=4, out=out, resume=True)
    (app / "pyproject.toml").write_text(PYPROJECT.replace("1.0", "2.0"))
    with pytest.raises(InputError, match="had another Flower run configuration"):
        run(app, rounds=4, out=out, resume=True)


@pytest.mark.parametrize("client", [client_fn, ClientApp(client_fn)])
def test_a_client_fn_keeps_its_state_through_a_resume(client, tmp_path):
    for rounds in (2, 3):
        done = run(client, config={"lr": 1}, rounds=rounds, out=tmp_path, resume=True)
    assert (done.model[0], done.loss, done.metrics) == (pytest.approx(6), 2, {"id": 1})


def test_a_restarted_client_has_its_own_context_and_state(folder, tmp_path):
    own = {"flower.client": folder(stepper(), server(Halving)), "flower.node.ward": "north"}
    for number, step in ((2, 1 / 4), (3, 2 / 8)):
        workload = load_workload(Settings.of(own, {"clients": 6}), 4)
        workload.flower.keep_state(tmp_path)
        (site,) = workload.sites
        assert site.train(workload.first, number) == pytest.approx(step, abs=1e-6)
    assert site.context.node_config == {"partition-id": 4, "num-partitions": 6, "ward": "north"}
    assert site.examples_reported == 10


def test_a_stored_state_keeps_its_values_and_their_order(tmp_path):
    layers = [np.full(2, index) for index in range(12)]
    own = ConfigRecord({"seen": [3, 1], "name": "a", "key": b"k"})
    StateFolder(tmp_path).save(RecordDict({"head": ArrayRecord(layers), "own": own}), 1)
    state = StateFolder(tmp_path).load(None)
    assert np.array_equal(state["head"].to_numpy_ndarrays(), layers)
    assert list(state["own"].items()) == list(own.items())


def test_a_server_fn_gives_the_arrays_the_config_and_the_scores(folder):
    def server_fn(context):
        chosen = older.strategy.FedAvg(
            fraction_fit=0.1,
            min_available_clients=50,
            initial_parameters=ndarrays_to_parameters([np.ones(2)]),
            on_fit_config_fn=lambda number: {"lr": 10 * number},
            evaluate_fn=lambda number, arrays, config: (arrays[0][0], {}),
            evaluate_metrics_aggregation_fn=lambda pairs: {"top": max(m["id"] for _, m in pairs)},
        )
        return older.ServerAppComponents(strategy=chosen, config=older.ServerConfig(2))

    done = run(folder(ClientApp(client_fn), ServerApp(server_fn=server_fn)))
    assert done.loss == pytest.approx(1 + 10 + 20 * 2)
    assert done.metrics == {"top": 2, "clients_loss": 2}


def test_a_client_app_trains_a_given_module():
    module = torch.nn.Linear(2, 1)
    done = fl_chain.simulate(
        module, [stepper()] * 3, rounds=2, flower={"config": {"lr": 1}}, **PLAIN
    )
    assert torch.allclose(done.model.weight, module.weight + 3)
    with pytest.raises(InputError, match=r"set flower\.client to the app's folder"):
        run(stepper())


def test_failures_of_evaluate_reach_the_log_and_the_summary(folder, tmp_path, caplog):
    app = stepper()

    @app.evaluate()
    def evaluate(message, context):
        return [
            reply(message, dice=0.5),
            Message(Error(0, "no scans"), reply_to=message),
            Message(RecordDict(), reply_to=message),
            None,
        ][context.node_id]

    central = server(evaluate_fn=lambda number, arrays: 1 / 0)
    run(folder(app, central), clients=4, rounds=1, out=tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["metrics"] == {"dice": 0.5, "evaluate_failures": 4}
    for cause in ("no scans", "no metric num-examples", "return a Message", "App: ZeroDivision"):
        assert cause in caplog.text


def test_a_strategys_own_function_combines_the_metrics(folder):
    app = stepper()
    app.evaluate()(lambda message, context: reply(message, hits=context.node_id))

    def total(contents, key):
        return MetricRecord({"hits": sum(content["metrics"]["hits"] for content in contents)})

    summing = server(lambda: strategy.FedAvg(evaluate_metrics_aggr_fn=total))
    assert run(folder(app, summing)).metrics == {"hits": 3}
    assert run(folder(app, server(lambda: strategy.FedAvg(fraction_evaluate=0)))).metrics == {}


def test_the_first_lines_name_what_is_not_used(folder, capsys):
    app = folder(stepper(), server(lambda: strategy.FedAdam(fraction_train=0.5)))
    assert run(app, rounds=1, progress=True).rounds[0].reasons == {}
    shown = capsys.readouterr().out
    for note in ("FedAdam.aggregate_train is not run", "fraction_train=0.5", "App's 3 rounds"):
        assert note in shown


def with_main(main):
    app = ServerApp()
    app.main()(main)
    return app


def clipping():
    return strategy.DifferentialPrivacyServerSideFixedClipping(strategy.FedAvg(), 1, 1, 3)


@pytest.mark.parametrize(
    ("cause", "client", "server_app"),
    [
        ("FixedClipping is no kind of FedAvg", stepper(), server(clipping)),
        ("sends messages itself", stepper(), with_main(lambda grid, _: grid.send_and_receive([]))),
        ("never calls strategy.start", stepper(), with_main(lambda grid, _: None)),
        ("raised KeyError: 'n'", stepper(), with_main(lambda grid, it: it.run_config["n"])),
        ("different APIs", ClientApp(client_fn), server()),
        ("must be a ClientApp, not function", client_fn, server()),
    ],
)
def test_an_app_that_cannot_run_is_refused(folder, cause, client, server_app):
    start = strategy.Strategy.start
    with pytest.raises(InputError, match=cause):
        run(folder(client, server_app))
    assert strategy.Strategy.start is start


def test_a_second_app_of_the_same_name_is_not_taken_for_the_first(tmp_path):
    load_workload(Settings.of({"flower.client": EXAMPLES / "flower_pytorch"}), 0)
    with pytest.raises(InputError, match="is loaded under that name"):
        run(shutil.copytree(EXAMPLES / "flower_pytorch", tmp_path / "copy"))
