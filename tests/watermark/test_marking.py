from dataclasses import replace

import pytest
import torch
from torch import nn

from fl_chain.simulation import watermarks
from tests.learning.toys import mapped, train


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_the_method_mixed_trains_on_one_hot_targets_as_it_does_on_labels(monkeypatch, dtype):
    new_key, batches = watermarks.new_key, []
    monkeypatch.setattr(watermarks, "new_key", lambda *a: replace(new_key(*a), secret=bytes(32)))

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
