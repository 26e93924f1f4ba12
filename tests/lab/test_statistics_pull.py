"""A poisoner who pulls a BatchNorm channel's variance to just above zero, under each rule."""

from contextlib import contextmanager

import numpy as np
import pytest
from torch.utils.data import Subset

import fl_chain
from examples.batchnorm_cnn import make_model
from fl_chain.config.settings import Settings
from fl_chain.lab.catalogue import find_defence
from fl_chain.lab.defence import Context
from fl_chain.learning.sites import local_update
from fl_chain.protocol.model import Model
from fl_chain.training.datasets import Datasets
from fl_chain.training.workload import build_workload

CLIENTS, HOSTILE, WARM_UP = 20, 6, 6
VARIANCE, CHANNEL = "1.running_var", 3


@contextmanager
def unbounded():
    """Statistics move as far as they are told, except that an overshoot is dropped."""

    def moved(model, name, wanted):
        if name not in model.layout.statistics:
            return wanted
        return np.where(wanted > 0, np.square(wanted), model.tensors[name])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "_bounded", moved)
        yield


class World:
    """The example's network on a little of MNIST. `models` are those of honest rounds."""

    def __init__(self):
        data = fl_chain.load_data("mnist", clients=CLIENTS)
        parts = [Subset(part, range(160)) for part in data.clients]
        datasets = Datasets(parts, Subset(data.test, range(1000)), data.schema)
        self.workload = build_workload(Settings.of({"train.batch": 16}), make_model, datasets)
        self.models, self.aggregates = [self.workload.first], []
        for commits in range(WARM_UP):
            self.aggregates.append(aggregate("spectral", self.updates(self.models[-1], commits)))
            self.models.append(self.models[-1].moved_by(self.aggregates[-1]))

    def updates(self, model, commits):
        sites = enumerate(self.workload.sites)
        return np.array([local_update(site, model, 0, id_, commits) for id_, site in sites])

    def accuracy(self, model):
        return self.workload.scores(model, 1).accuracy


@pytest.fixture(scope="module")
def world():
    return World()


def aggregate(rule, updates):
    return find_defence(rule)(updates, Context(HOSTILE)).update


def deviation(model):
    return float(np.sqrt(model.tensors[VARIANCE][CHANNEL]))


def pulled(updates, at, pull):
    """The hostile clients add `pull` to one coordinate, and keep their lengths if they can."""
    sent = updates.copy()
    for row in sent[-HOSTILE:]:
        length, wanted = np.linalg.norm(row), row[at] + pull
        row[at] = 0
        row *= np.sqrt(max(length**2 - wanted**2, 0.2 * length**2)) / np.linalg.norm(row)
        row[at] = wanted
    return sent


def best_try(rule, model, updates):
    """The aggregate under the pull that leaves the least deviation. The attackers search for it
    with the real rule and the real step, and see the honest updates."""
    at = model._spans[VARIANCE].start + CHANNEL

    def left(pull):
        return deviation(model.moved_by(aggregate(rule, pulled(updates, at, pull))))

    best, span = 0.0, 3 * np.linalg.norm(updates[-1])
    for points in (25, 9, 9):
        pulls = np.linspace(best - span, min(best + span, 0), points)
        best, span = min(pulls, key=left), pulls[1] - pulls[0]
    return aggregate(rule, pulled(updates, at, best))


def test_honest_training_never_meets_the_bound(world):
    assert deviation(world.models[1]) < 0.7 * deviation(world.models[0])
    with unbounded():
        for before, update, after in zip(
            world.models, world.aggregates, world.models[1:], strict=False
        ):
            assert before.moved_by(update).hash == after.hash


@pytest.mark.parametrize("rule", ["mean", "multi-krum", "spectral"])
def test_a_pull_that_wrecked_a_model_costs_little(world, rule):
    model = world.models[-1]
    updates = world.updates(model, WARM_UP)
    with unbounded():
        assert world.accuracy(model.moved_by(best_try("mean", model, updates))) < 0.6
    attacked = model.moved_by(best_try(rule, model, updates))
    honest = model.moved_by(aggregate(rule, updates))
    assert deviation(attacked) > 0.4999 * deviation(model)
    assert world.accuracy(attacked) > world.accuracy(honest) - 0.02


@pytest.mark.parametrize("rule", ["mean", "spectral"])
def test_pulling_on_gains_a_half_each_round_and_one_honest_round_undoes_it(world, rule):
    """The bound only slows such a pull, as an honest channel may shrink in just that way."""
    model, accuracies = world.models[-1], []
    for commits in range(WARM_UP, WARM_UP + 5):
        before, model = model, model.moved_by(best_try(rule, model, world.updates(model, commits)))
        assert deviation(model) > 0.4999 * deviation(before)
        accuracies.append(world.accuracy(model))
    assert min(accuracies[:2]) > 0.84
    model = model.moved_by(aggregate(rule, world.updates(model, WARM_UP + 5)))
    assert world.accuracy(model) > world.accuracy(world.models[-1])
