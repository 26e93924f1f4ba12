from dataclasses import replace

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
from fl_chain.watermark.removal import Thief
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
