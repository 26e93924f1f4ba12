"""Small data that a model learns in a few rounds."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fl_chain
from fl_chain.learning.state import copied


def blobs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=generator)
    return TensorDataset(
        3 * torch.eye(4, 6)[labels] + torch.randn(count, 6, generator=generator), labels
    )


CLIENTS, TEST = [blobs(129, seed) for seed in range(8)], blobs(400, 99)


def mapped(change):
    """The clients' data and the test set, with `change(inputs, labels)` applied."""
    return [change(*data.tensors) for data in CLIENTS], change(*TEST.tensors)


def train(make, clients=CLIENTS, test=TEST, **settings):
    """In plaintext unless told: a contract's rule gives the same model either way."""
    usual = {"rounds": 4, "progress": False, "private": False, "train.batch": 16}
    return fl_chain.simulate(make, clients, test, **usual | settings)


class Calls(nn.Module):
    """Two dense layers, which `forward(module, inputs)` uses as it likes."""

    def __init__(self, forward):
        super().__init__()
        self.first, self.second, self.run = nn.Linear(6, 4), nn.Linear(6, 4), forward

    def forward(self, x):
        return self.run(self, x)


def one_step(start, data, loss, **settings):
    """Plays a round in which each client takes one step on all of `data`, which is the test set
    too. Asserts that this is plain PyTorch's step on `loss(module)`, and returns the run."""
    usual = {"rounds": 1, "rule": "fedavg", "train.batch": 1000, "train.rate": 0.5}
    run, expected = train(start, [data] * 3, data, **usual | settings), copied(start)
    loss(expected).backward()
    assert any(p.grad is not None and p.grad.to_dense().any() for p in expected.parameters())
    torch.optim.SGD(expected.parameters(), 0.5).step()
    torch.testing.assert_close(run.model.state_dict(), expected.state_dict(), atol=1e-5, rtol=1e-4)
    return run
