"""A deployment with the user's own model and loss, whose owner has no data."""

import runpy

import numpy as np
import pytest

import fl_chain
from fl_chain.deployment.settings import DeploymentSettings
from fl_chain.deployment.training import first_model
from fl_chain.protocol.model import Model
from tests.deployment.cluster import Cluster

OWN_CODE = """
from torch import nn

def make():
    return nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Linear(4, 1), nn.Sigmoid())

def loss(outputs, targets):
    return nn.functional.binary_cross_entropy(outputs[:, 0], targets.float())
"""


@pytest.mark.parametrize(
    "train",
    [
        {
            "loss": lambda outputs, targets: (
                -outputs.log_softmax(1).gather(1, targets[:, None]).mean()
            )
        },
        {"step": lambda model, batch: model(batch["image"]).mean()},
    ],
)
def test_the_first_model_needs_no_data_that_suits_the_users_code(train):
    schema = {"classes": ["no", "yes"], "shape": [4]}
    own, usual = (
        first_model(DeploymentSettings.of(given), schema, False, None)
        for given in ({"train": train}, {})
    )
    assert own.vector.tolist() == usual.vector.tolist()


@pytest.mark.slow
def test_clients_accept_the_first_model_and_the_last_one_records_the_objective(tmp_path):
    (tmp_path / "own.py").write_text(OWN_CODE)
    train = {"loss": "own:loss", "schedule": "cosine", "proximal": 0.1}
    with Cluster(tmp_path, rounds=2, model="own:make", train=train) as cluster:
        cluster.deploy().start(cluster.clients.pop(1), "--out", "result")
        cluster.start_all()
        assert cluster.finish("client0") == cluster.finish("client1") == 0
        layout = Model((cluster.state("client0") / "model.safetensors").read_bytes()).layout
    assert (layout.objective["kind"], layout.objective["probabilities"]) == ("yes-or-no", True)
    assert layout.frozen == ["0.running_mean", "0.running_var"]
    own = runpy.run_path(str(tmp_path / "own.py"))["make"]
    predicted = fl_chain.predict(cluster.state("client0"), np.eye(4), model=own)
    assert predicted.column_names == ["index", "prediction", "probability_0", "probability_1"]
    assert fl_chain.predict(tmp_path / "result", np.eye(4), model=own) == predicted
