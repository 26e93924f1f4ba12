"""Privacy budgets and secret randomness, in clients that run the real command."""

import json
import shutil

import pytest

from fl_chain import InputError
from fl_chain.chain.development import skip_time
from fl_chain.chain.state import Phase
from fl_chain.deployment.federation_file import FederationFile
from tests.deployment.cluster import Cluster

# Data that notes what the global generator gives: as it is loaded, and whenever it is read.
NOTING_DATA = """
import torch

def note(event):
    with open(__name__ + ".txt", "a") as file:
        print(event, torch.rand((), dtype=torch.float64).item(), file=file)

class Noting(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 15:
            note("read")
        return torch.full((4,), index % 2 - 0.5), index % 2

def load():
    note("load")
    return Noting()
"""


def client(cluster, name, *options):
    return ["client", cluster.path, "--key", f"{name}.json", *options]


def test_a_round_after_an_abort_is_trained_anew_and_paid_for_until_the_budget_is_spent(tmp_path):
    """Three of six clients are too few, so every round aborts, on the same model."""
    with Cluster(tmp_path, rounds=2, privacy={"epsilon": 8}) as cluster:
        cluster.deploy()
        for name, options in (("client1", []), ("client2", ["--reproducible"])):
            (tmp_path / f"{name}_data.py").write_text(NOTING_DATA)
            options += ["--data", f"{name}_data:load", "--set", "privacy.epsilon=none"]
            cluster.spawn(name, client(cluster, name, *options))
        cluster.clients = ["client0"]
        cluster.start_all()
        for number in (1, 2, 3, 4):
            for name in ("client0", "client1", "client2"):
                cluster.await_log(name, f"round {number}: uploaded")
            abort(cluster, number)
        assert cluster.finish("client0", 30) == 1
        assert "error: its privacy budget is spent: 4 rounds" in cluster.logs["client0"][-1]
        account = json.loads((cluster.state("client0") / "privacy.json").read_text())
        assert account["rounds"] == 4

        for name in ("client1", "client2"):
            cluster.await_log(name, "round 5: uploaded")
        secret, public = (
            (tmp_path / f"{name}_data.txt").read_text().splitlines()[-3:]
            for name in ("client1", "client2")
        )
        assert (len(set(secret)), len(set(public))) == (3, 1)

        cluster.path.write_text(cluster.path.read_text().replace("epsilon = 8", ""))
        said = cluster.run(*client(cluster, "client0", "--data", "client0.npz"), fails=True)
        assert "training without noise would void its promise" in said


def abort(cluster, number):
    """Skips the chain's clock past the deadline for uploads, and waits for the next round."""
    skip_time(cluster.node, 620)
    cluster.wait(lambda status: status.round > number and status.phase == Phase.RECORDING)


def test_a_client_whose_state_is_lost_gets_no_new_budget(tmp_path):
    with Cluster(tmp_path, rounds=1) as cluster:
        budget = ["--set", "privacy.epsilon=4"]
        cluster.deploy().start("client0", *budget)
        cluster.clients.remove("client0")
        cluster.start_all()
        assert cluster.finish("client0") == 0
        assert any("of 4 is spent" in line for line in cluster.logs["client0"])
        again = client(cluster, "client0", "--data", "client0.npz", *budget)
        shutil.rmtree(cluster.state("client0"))
        assert "covers 0 rounds, but its client has taken part in 1" in cluster.run(
            *again, fails=True
        )


def test_reproducible_is_refused_on_a_chain_that_is_not_local(tmp_path):
    with Cluster(tmp_path, anvil_options=["--chain-id", "2026"]) as cluster:
        arguments = client(cluster.deploy(), "client0", "--data", "client0.npz", "--reproducible")
        assert "only for chain 1337 or 31337" in cluster.run(*arguments, fails=True)


def test_a_budget_in_the_file_is_a_default_and_nothing_to_agree_on(tmp_path):
    with Cluster(tmp_path) as cluster:
        without = cluster.deploy().file.agreed()
        cluster.path.write_text(cluster.path.read_text() + "\n[privacy]\nepsilon = 8\ndelta = 1e-6")
        file = FederationFile.load(cluster.path)
    assert file.agreed() == without
    assert b"privacy" not in without
    assert (file.topics.scores, file.settings().answers("scores")) == (True, False)
    chosen = [file.settings([own]).privacy for own in ({}, {"privacy.epsilon": "2"})]
    assert [(p.epsilon, p.delta) for p in chosen] == [(8, 1e-6), (2, 1e-6)]
    with pytest.raises(InputError, match="greater than 0"):
        file.settings([{"privacy.epsilon": "-1"}])
