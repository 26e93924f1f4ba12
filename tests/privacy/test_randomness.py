"""A deployed client's randomness, against someone who knows every public value."""

import random
import warnings

import numpy as np
import pytest
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from fl_chain.config.settings import Settings
from fl_chain.learning.randomness import secret, seeded
from fl_chain.training.datasets import Datasets
from fl_chain.training.workload import build_workload, load_workload
from tests.learning.toys import CLIENTS, train


def draws():
    return torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()


def differ(first, second):
    return all(a != b for a, b in zip(first, second, strict=True))


def drawn(*key):
    with seeded(*key):
        return draws()


def follows_from_its_seed():
    """Whether trying all 2³² seeds of torch's generator would find its next values."""
    guess = torch.Generator().manual_seed(torch.initial_seed())
    return torch.equal(torch.rand(4), torch.rand(4, generator=guess))


def test_public_values_regenerate_a_simulations_randomness_but_not_a_secret_one():
    public = drawn(0, 1, 2)
    with secret():
        first, second = drawn(0, 1, 2), drawn(0, 1, 2)
    assert differ(public, first)
    assert differ(first, second)
    assert drawn(0, 1, 2) == public


def test_no_seed_gives_the_secret_state():
    with seeded(0):
        assert follows_from_its_seed()
    with secret():
        assert not follows_from_its_seed()
        values = torch.randn(100_000)
    assert (values.mean(), values.std()) == (pytest.approx(0, abs=0.03), pytest.approx(1, abs=0.03))


def test_the_callers_randomness_is_left_as_it_was():
    with seeded(5):
        with secret():
            draws()
        assert draws() == drawn(5)


class Noised(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return follows_from_its_seed()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_no_seed_gives_the_state_of_a_loaders_worker():
    loader = DataLoader(Noised(), batch_size=None, num_workers=1)
    with secret():
        assert list(loader) == [False]
    assert list(loader) == [True]


def test_code_that_seeds_torch_itself_is_warned(monkeypatch):
    said = []
    monkeypatch.setattr("fl_chain.learning.randomness.logger.warning", said.append)
    with secret():
        drawn(0)
    assert said == []
    with secret():
        torch.manual_seed(42)
    assert "remove its torch.manual_seed" in said[0]


class FlowerClient:
    def __init__(self, _):
        self.made_with = draws()

    def get_parameters(self, config):
        return [np.zeros(3)]

    fit = None


def test_a_flower_client_is_made_under_secret_randomness():
    def made_with():
        settings = Settings.of({"flower.client": FlowerClient})
        return load_workload(settings, 0).sites[0].client.made_with

    public = made_with()
    with secret():
        assert differ(made_with(), public)
    assert made_with() == public


def test_a_models_random_constants_stay_the_same_for_all_parties():
    def make():
        module = nn.Linear(6, 4)
        module.register_buffer("projection", torch.randn(6), persistent=False)
        return module

    def projection():
        workload = build_workload(Settings(), make, Datasets(CLIENTS[:1], None))
        return workload.result(workload.first).projection

    public = projection()
    with secret():
        assert torch.equal(projection(), public)


def test_a_users_own_opacus_leaves_no_hooks_for_the_next_client():
    def own(model, dataset):
        with warnings.catch_warnings(action="ignore"):
            wrapped, optimiser, loader = PrivacyEngine().make_private(
                module=model,
                optimizer=torch.optim.SGD(model.parameters(), 0.5),
                data_loader=DataLoader(dataset, 43),
                noise_multiplier=0.5,
                max_grad_norm=1.0,
            )
            for inputs, labels in loader:
                optimiser.zero_grad()
                functional.cross_entropy(wrapped(inputs), labels).backward()
                optimiser.step()

    run = train(nn.Linear(6, 4), train=own)
    assert [record.absent for record in run.rounds] == [[]] * 4
    assert run.accuracy > 0.8
