"""More clients than a round invites, and training on Ray."""

import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fl_chain import InputError, LocalFederation
from fl_chain.protocol.draw import chance_of_more, draw
from tests.commands import command, settings
from tests.learning.toys import TEST, blobs, train


def test_a_draw_is_even_and_its_tail_is_as_computed():
    draws = [draw(50, 10, b"\x01" * 32, number) for number in range(3000)]
    assert all(len(set(drawn)) == 10 for drawn in draws)
    assert np.bincount(np.ravel(draws)) == pytest.approx([600] * 50, abs=90)
    crowded = np.mean([sum(client < 10 for client in drawn) > 3 for drawn in draws])
    assert crowded == pytest.approx(chance_of_more(50, 10, 10, 3), abs=0.02)


def test_results_name_clients_by_their_own_indices(rng):
    updates = rng.normal(1, 0.1, (250, 20))
    updates[::10] *= -1
    with LocalFederation(clients=250, invited=12) as federation:
        results = [federation.aggregate(updates) for _ in range(3)]
    assert len({tuple(result.invited) for result in results}) == 3
    for result in results:
        assert result.update == pytest.approx(result.weights @ updates[result.invited], abs=1e-4)
        flippers = {client for client in result.invited if client % 10 == 0}
        assert len(flippers) > 3 or flippers <= set(result.flagged) <= set(result.invited)
    with pytest.raises(InputError, match="from 3 to 10,000"):
        LocalFederation(clients=10_001)


def dying_once(model, dataset, config):
    """The first worker to reach round 2 is killed."""
    if config["round"] == 2 and (flag := os.environ.get("KILL_ONCE")):
        try:
            Path(flag).touch(exist_ok=False)
            os.kill(os.getpid(), 9)
        except FileExistsError:
            pass
    inputs, labels = dataset.tensors
    nn.functional.cross_entropy(model(inputs + torch.randn_like(inputs) / 10), labels).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= parameter.grad


@contextmanager
def two_nodes(folder, monkeypatch):
    """On loopback alone. Unless Ray finds a cluster's configuration at home, its head asks three
    clouds' metadata services who they are, even with its usage reports off."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    from ray.cluster_utils import Cluster

    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 1")
    node = {"num_cpus": 1, "object_store_memory": 2**27}
    with monkeypatch.context() as theirs:
        theirs.setenv("HOME", str(folder))
        theirs.setenv("KILL_ONCE", str(folder / "killed"))
        theirs.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node)
    try:
        yield cluster
    finally:
        cluster.shutdown()


@pytest.mark.slow
def test_on_two_ray_nodes_a_killed_worker_changes_nothing(tmp_path, monkeypatch, idx_folder):
    clients = [blobs(12, seed) for seed in range(1000)]
    given = {"rounds": 3, "train": dying_once, "attack": {"name": "sign-flip", "fraction": 0.1}}
    alone = train(lambda: nn.Linear(6, 4), clients, TEST, **given)
    grid = [
        "sweep",
        "--grid",
        "rule=mean,spectral",
        *settings(data__source=idx_folder, rounds=1, clients=6),
    ]
    table = command(*grid, "--jobs", 1, "--out", tmp_path / "alone")[1].splitlines()[:4]

    with two_nodes(tmp_path, monkeypatch) as cluster:
        given |= {"ray": cluster.address, "private": True, "out": tmp_path / "run"}
        spread = train(lambda: nn.Linear(6, 4), clients, TEST, **given)
        on_ray = command(*grid, *settings(ray=cluster.address), "--out", tmp_path / "ray")[1]
    assert (tmp_path / "killed").exists()
    assert (spread.model_hash, len(spread.rounds[-1].invited)) == (alone.model_hash, 100)
    assert spread.accuracy > 0.85
    assert on_ray.splitlines()[:4] == table
    assert command("audit", tmp_path / "run")[0] == 0
