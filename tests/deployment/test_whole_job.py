"""Six deployed sites go from their own files to predictions, with no pooled row and no number
written by hand."""

import csv
import json
import tomllib

import numpy as np
import pytest
import tomlkit
import torch
from safetensors.torch import load_file
from sklearn import metrics

import fl_chain
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.examples import DatasetExamples
from fl_chain.learning.models import mlp
from fl_chain.training.validation import held_back
from tests.deployment.cluster import Cluster
from tests.tallies.tables import COLUMNS, ROWS, write_sites


class Hospitals(Cluster):
    def __init__(self, folder, in_pounds=None, **settings):
        super().__init__(folder, **settings)
        self.tables = write_sites(self.folder, in_pounds=in_pounds)
        document = tomlkit.parse(self.path.read_text())
        del document["schema"]
        self.path.write_text(tomlkit.dumps(document | {"columns": COLUMNS}))

    def start_client(self, name, *options):
        own = ["--key", f"{name}.json", "--data", f"{name}.csv", "--out", f"{name}-out"]
        self.spawn(name, ["client", self.path, *own, "--reproducible", *options])

    def start_edges(self):
        for name in self.edges:
            self.start(name)
        for name in self.edges:
            self.await_log(name, "listens on")

    def agree(self, fails=False):
        return self.run("schema", self.path, "--key", "owner.json", fails=fails)

    def said(self, name):
        return "\n".join(self.logs[name])


def test_from_files_to_predictions(tmp_path):
    with Hospitals(tmp_path, in_pounds=3, rounds=60, stop={"patience": 2}).deploy() as cluster:
        cluster.start_edges()
        for name in cluster.clients:
            cluster.start_client(name)
        assert "run `fl-chain schema` first" in cluster.owner("publish", fails=True)
        assert "6 sites agreed on the schema" in cluster.agree()
        cluster.owner("publish")
        assert [cluster.finish(name, 300) for name in cluster.clients] == [0] * 6
        report = json.loads(cluster.run("status", cluster.path, "--json"))
        assert "validation of the best model" in cluster.run("status", cluster.path)
        cluster.run("audit", cluster.path, "--key", "edge0.json")
        cluster.run("predict", "client5-out", "client5.csv", "--out", "predictions.csv")

    schema = Schema.model_validate(tomllib.loads(cluster.path.read_text())["schema"])
    assert Schema.load(tmp_path / "client5-out" / "schema.json") == schema
    rows = [row for path in cluster.tables for row in csv.DictReader(path.open())]
    ill = sum(row["outcome"] == "ill" for row in rows)
    assert schema.class_counts == [sum(ROWS) - ill, ill]
    age, weight, marker, year, group = schema.features
    for feature in (age, marker, year):
        values = [float(row[feature.name]) for row in rows if row[feature.name]]
        assert abs(feature.mean - np.mean(values)) < 0.2 * np.std(values)
        assert feature.scale == pytest.approx(np.std(values), rel=0.05)
    assert (marker.gaps, age.gaps, group.name) == (True, False, "Blood-Group")
    assert abs(weight.mean - 77) < 5
    for name in cluster.clients:
        said = cluster.said(name)
        assert ("other units" in said) == (name == "client3")
        assert f"model {report['models']}: validation: balanced accuracy" in said
    before_training = cluster.said("client3").partition("round 1: uploaded")[0]
    assert "the column 'weight' is 1" in before_training

    scored = report["validation"]
    assert [entry["model"] for entry in scored] == list(range(1, report["models"] + 1))
    best = [entry for entry in scored if entry["is_best"]][-1]
    assert (report["stopped_early"], report["models"]) == (True, best["model"] + 2)

    files = {"source": cluster.tables, "holdout": 0, "schema": tmp_path / "client5-out/schema.json"}
    data = fl_chain.load_data(**files)
    held = [
        held_back(DatasetExamples(own, ""), 0.15, schema, [0, site])[1][:]
        for site, own in enumerate(data.clients)
    ]
    inputs, labels = map(torch.cat, zip(*held, strict=True))
    for entry, name in ((best, "best"), (scored[-1], "model")):
        model = mlp(schema.input_shape, 2)
        model.load_state_dict(load_file(tmp_path / "client5-out" / f"{name}.safetensors"))
        pooled = metrics.roc_auc_score(labels, model(inputs).detach().diff().squeeze())
        print(name, entry["scores"]["auc"], pooled)
        assert entry["scores"]["auc"] == pytest.approx(pooled, abs=0.001)

    predicted = list(csv.DictReader((tmp_path / "predictions.csv").open()))
    own = rows[-ROWS[-1] :]
    assert [row["patient_id"] for row in predicted] == [row["patient_id"] for row in own]
    truth, said = [row["outcome"] for row in own], [row["prediction"] for row in predicted]
    assert metrics.balanced_accuracy_score(truth, said) > 0.65

    # A simulation stops at the same model, and finds the same one best.
    run = fl_chain.simulate(
        mlp, data, rounds=60, stop={"patience": 2}, sizes="equal", private=False, progress=False
    )
    assert (run.model_hash, run.best_round) == (report["model_hash"], best["model"])
    assert run.best_threshold == best["threshold"]


def test_a_site_that_is_late_or_declines_holds_nothing_up(tmp_path):
    deadlines = {"upload": 12, "relay": 2, "resolve": 600}
    with Hospitals(tmp_path, rounds=2, deadlines=deadlines).deploy() as cluster:
        cluster.start_edges()
        cluster.tables[1].write_text(cluster.tables[1].read_text().replace(",O,", ",AB,"))
        for name in cluster.clients[:3]:
            cluster.start_client(name)
            cluster.await_log(name, "waiting for `fl-chain schema`")
        assert "'AB' in the column 'Blood-Group'" in cluster.said("client1")
        assert "needs 4, and client3, client4, client5 sent nothing" in cluster.agree(fails=True)

        cluster.start_client("client5", "--set", "privacy.epsilon=8")
        for name in cluster.clients[3:]:
            if name != "client5":
                cluster.start_client(name)
            cluster.await_log(name, "waiting for `fl-chain schema`")
        assert "5 sites agreed on the schema" in cluster.agree()
        assert "has a schema already" in cluster.agree(fails=True)
        cluster.owner("publish")
        assert [cluster.finish(name) for name in cluster.clients] == [0] * 6
        scored = json.loads(cluster.run("status", cluster.path, "--json"))["validation"]
        assert "this client scores no model" in cluster.said("client5")
        assert [(entry["sites"], entry["pooled"]) for entry in scored] == [(5, True)] * 2

        cluster.owner("upgrade", "--set", "rounds=3")
        cluster.contract = type(cluster.contract)(cluster.node, cluster.file.plan.chain.contract)
        for name in cluster.clients[:5]:
            cluster.start_client(name)
        cluster.start_client("client5", "--set", "privacy.epsilon=16", "--set", "tallies=scores")
        assert [cluster.finish(name) for name in cluster.clients] == [0] * 6
        scored = json.loads(cluster.run("status", cluster.path, "--json"))["validation"]
        # The site that now answers is not on the panel, which the new contracts took over.
        assert [(entry["sites"], entry["pooled"]) for entry in scored] == [(5, True)] * 3


def test_the_owners_file_cannot_make_a_site_with_a_budget_answer(tmp_path):
    with Hospitals(tmp_path, tallies="schema,scores") as cluster:
        file = cluster.file
    assert file.settings([{"train.device": "cpu"}]).answers("scores")
    for budget in ({"privacy.epsilon": 8}, {"leakage": {"kappa": 10}}):
        assert not any(map(file.settings([budget]).answers, ("schema", "scores")))
        assert file.settings([budget, {"tallies": "scores"}]).answers("scores")
