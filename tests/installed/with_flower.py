"""Run by test_installed.py, in an environment that has the real flwr."""

import numpy as np
import pytest
import torch
from flower_client import RingClient, rings
from flwr.client import NumPyClient
from flwr.server.strategy.aggregate import aggregate

import fl_chain

QUICK = {"private": False, "progress": False}


class Shifter(NumPyClient):
    """Adds its own amount to everything, counters and scalars too."""

    def __init__(self, shift, examples=10, width=3):
        self.shift, self.examples, self.width = shift, examples, width

    def get_parameters(self, config):
        return [np.zeros(self.width, np.float32), np.float64(20), np.array(5), np.arange(2)]

    def fit(self, parameters, config):
        shift = self.shift * config["server_round"] * config.get("gain", 1)
        moved = [np.resize(parameters[0], self.width) + shift, *(p + shift for p in parameters[1:])]
        return moved, self.examples, {}


def test_a_private_round_is_flowers_fedavg_and_leaves_integers_alone():
    clients = [Shifter(shift) for shift in (1, 2, 3)]
    config = {"server_round": 1, "gain": 0.5}
    expected = aggregate([c.fit(c.get_parameters({}), config)[:2] for c in clients])
    wrapped = [client.to_client() for client in clients]
    run = fl_chain.simulate(None, wrapped, rounds=1, rule="mean", flower={"config": {"gain": 0.5}})
    for ours, theirs in zip(run.model[:2], expected, strict=False):
        assert ours == pytest.approx(theirs, abs=1e-3)
    assert (run.model[2].tolist(), run.model[3].tolist(), run.accuracy) == (5, [0, 1], None)


def test_clients_in_trouble_are_told_and_the_round_goes_on():
    troubled = [Shifter(1, width=4), Shifter(np.nan), Shifter(1, examples=0), Shifter(None)]
    clients = [Shifter(1), *troubled, Shifter(1), Shifter(1)]
    run = fl_chain.simulate(None, clients, rounds=1, hostile_clients=0)
    causes = ["has shape (4,), but the federation's (3,)", "diverged", "data is empty", "TypeError"]
    for client, cause in enumerate(causes, 1):
        assert cause in run.rounds[0].reasons[client]
    assert run.model[0] == pytest.approx(1)


def test_when_every_client_has_no_examples_the_run_stops_and_says_so():
    with pytest.raises(fl_chain.RoundFailed, match="client 0, 1, 2: its data is empty"):
        fl_chain.simulate(None, [Shifter(1, examples=0)] * 3, **QUICK)


def test_variances_are_found_among_nameless_arrays_and_stay_positive():
    clients = [RingClient(partition, 0.2) for partition in range(6)]
    attack = {"name": "ipm", "fraction": 0.5}
    run = fl_chain.simulate(None, clients, rounds=6, rule="mean", attack=attack, **QUICK)
    assert run.model[5].min() > 0
    assert run.loss is not None


def test_with_the_module_a_run_gives_it_back_and_tests_it():
    clients = [RingClient(partition, 0.2) for partition in range(6)]
    run = fl_chain.simulate(clients[0].net, clients, test=rings(99), rounds=8, **QUICK)
    points, labels = rings(99)
    assert run.accuracy == (run.model(points).argmax(1) == labels).sum().item() / 400 > 0.9
    assert not torch.equal(run.model[1].running_var, torch.ones(32))
