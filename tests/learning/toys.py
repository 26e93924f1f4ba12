"""Small data that a model learns in a few rounds."""

import torch
from torch.utils.data import TensorDataset

import fl_chain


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
