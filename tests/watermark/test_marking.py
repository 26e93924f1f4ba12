from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fl_chain.learning.sites import local_update
from fl_chain.simulation import watermarks
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.training.datasets import Datasets
from fl_chain.training.workload import build_workload
from fl_chain.watermark.key import Key
from fl_chain.watermark.marking import MarkingSite
from fl_chain.watermark.outlook import outlook
from fl_chain.watermark.removal import Thief
from fl_chain.watermark.spread import SpreadSite
from tests.learning.toys import mapped, train


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_the_method_mixed_trains_on_one_hot_targets_as_it_does_on_labels(monkeypatch, dtype):
    new_key, batches = watermarks.new_key, []
    monkeypatch.setattr(watermarks, "new_key", lambda *a: replace(new_key(*a), secret=bytes(32)))
    # The two runs' models record other objectives, so their hashes would give other labels.
    monkeypatch.setattr(Key, "labels", lambda key, _: [n % 4 for n in range(key.triggers)])

    def loss(outputs, targets):
        batches.append(targets)
        return nn.functional.cross_entropy(
            outputs, targets.float() if targets.ndim > 1 else targets
        )

    def mixed_batches(change):
        batches.clear()
        given = {"train.loss": loss, "watermark": {"owners": 1, "method": "mixed"}}
        train(lambda: nn.Linear(6, 4), *mapped(change), rounds=2, **given)
        return torch.cat([targets for targets in batches if len(targets) == 16 + 2])

    rows = mixed_batches(lambda x, y: (x, nn.functional.one_hot(y, 4).to(dtype)))
    labels = mixed_batches(lambda x, y: (x, y))
    assert (rows.dtype, torch.equal(rows, nn.functional.one_hot(labels, 4))) == (dtype, True)


@pytest.mark.parametrize(
    ("outputs", "tail", "label"),
    [(1, nn.Sigmoid(), lambda y: y > 1), (4, nn.Softmax(1), lambda y: y)],
)
def test_a_model_that_gives_probabilities_is_marked_and_distilled_as_its_logits_are(
    outputs, tail, label
):
    def marked_and_distilled(last):
        def make():
            return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, outputs), last)

        sites, _ = mapped(lambda x, y: (x, label(y)))
        workload = build_workload(SimulationSettings(), make, Datasets(sites, None))
        learner, site = workload.learner, workload.sites[0]
        key = Key(bytes(20), (6,), max(outputs, 2), 8, secret=bytes(32))
        marking = MarkingSite(site, learner, key, lambda: bytes(32), "least-norm", 1.5)
        model = workload.plain_first  # the same bytes for both, as the decoys follow its hash
        student = dict(Thief(model, learner, site.examples).attempts(model.moved_by(model.vector)))
        return local_update(marking, model, 0, 0, 0), student["distillation"].vector

    pairs = zip(marked_and_distilled(tail), marked_and_distilled(nn.Identity()), strict=True)
    for found, expected in pairs:
        assert found == pytest.approx(expected, abs=1e-4)


class Steady:
    """A site whose update is always the same."""

    def __init__(self, update):
        self.train = lambda *_: update.copy()


@pytest.fixture
def spreading(rng):
    """A marking site on a wide network, its task's update, and two models in a row."""

    def make():
        return nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 4))

    workload = build_workload(SimulationSettings(), make, Datasets(mapped(lambda *e: e)[0], None))
    first = workload.plain_first
    task, step = rng.normal(size=(2, first.dimension)) / 100
    key = Key(bytes(20), (6,), 4, 64, secret=bytes(32))
    site = SpreadSite(Steady(task + step), workload.learner, key, lambda: bytes(32), 1.5)
    return site, task + step, first, first.moved_by(step)


def test_a_marked_update_keeps_its_length_and_its_pull_along_the_last_step(spreading):
    site, task, first, second = spreading
    site.train(first, 9)
    step = first.update_to(second.tensors)
    for _ in range(2):  # a round that is played again has the same last step
        update = site.train(second, 10)
        assert np.linalg.norm(update) == pytest.approx(np.linalg.norm(task), rel=0.03)
        assert update @ step == pytest.approx(task @ step, rel=0.06)
        assert update @ task < 0.85 * task @ task


def test_a_mark_begins_gently_and_stops_when_it_is_strong(spreading, monkeypatch):
    site, task, first, _ = spreading
    changes = [np.linalg.norm(site.train(first, number) - task) for number in (1, 2, 4, 7)]
    assert 0 == changes[0] < changes[1] < changes[2] < changes[3]
    ascent = SpreadSite._ascent
    monkeypatch.setattr(SpreadSite, "_ascent", lambda *given: (30, ascent(*given)[1]))
    assert np.array_equal(site.train(first, 7), task)


@pytest.mark.parametrize(
    ("p_value", "first", "now", "said"),
    [
        (1.0, 2, 2, "has only just begun"),
        (0.4, 2, 20, "does not show yet: expect it to need more than 106 rounds"),
        (
            1e-6,
            2,
            10,
            "verify by about round 15, and be strong enough for a claim by about round 23",
        ),
        (1e-6, 104, 110, "verify by about round 116,"),
        (1e-15, 2, 20, "verifies, and should be strong enough for a claim by about round 28"),
        (1e-30, 2, 20, "verifies, and is strong enough for a claim"),
    ],
)
def test_an_owner_is_told_how_many_rounds_its_mark_needs(p_value, first, now, said):
    assert said in outlook(p_value, first, now)
