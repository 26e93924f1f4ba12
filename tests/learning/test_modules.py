"""Any torch module, and the ways in which other frameworks have got one wrong."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fl_chain
from fl_chain import InputError
from tests.learning.toys import CLIENTS, TEST, mapped, train


def batchnorm():
    return nn.Sequential(
        nn.BatchNorm1d(6), nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)
    )


class Odd(nn.Module):
    """Tied and frozen weights, an adapter, and buffers of every kind."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 6).requires_grad_(False)
        self.first, self.second, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.LazyLinear(4)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("counter", torch.tensor(5))
        self.register_buffer("order", torch.arange(6) + 2**40)
        self.register_buffer("mask", torch.tensor([True, False]))
        self.register_buffer("floor", torch.tensor(-torch.inf))
        self.register_buffer("divisor", torch.tensor(2.0))
        self.register_buffer("average", torch.zeros(6))

    def forward(self, x):
        if self.training:
            self.average.lerp_(x.mean(0), 0.5)
        x = x.maximum(self.floor) / self.divisor
        return self.head(x + self.base(x) + self.gain * self.second(self.first(x).relu()))


def test_an_odd_module_keeps_what_is_fixed_and_moves_the_rest(tmp_path, capsys):
    start = Odd()
    start(TEST.tensors[0][:1] * 0)
    run = train(start, private=True, out=tmp_path, progress=True, attack={"name": "gaussian"})
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    Odd().load_state_dict(saved)
    moved = {name for name, old in start.state_dict().items() if not torch.equal(old, saved[name])}
    layers = {
        f"{layer}.{part}" for layer in ("first", "second", "head") for part in ("weight", "bias")
    }
    assert moved == {"gain", "average", *layers}
    assert torch.equal(saved["first.weight"], saved["second.weight"])
    assert f" {36 + 6 + 6 + 28 + 1 + 6} parameters" in capsys.readouterr().out
    assert run.accuracy > 0.8


@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_train_and_keep_their_type(tmp_path, dtype, optimiser):
    settings = {"train.optimiser": optimiser, "rounds": 8, "train.rate": 0.05, "out": tmp_path}
    run = train(lambda: batchnorm().to(dtype), **settings)
    assert run.accuracy > 0.85
    assert safetensors.torch.load_file(tmp_path / "model.safetensors")["1.weight"].dtype == dtype


def test_batchnorm_on_raw_units_holds_under_sign_flips():
    clients, test = mapped(lambda x, y: (x * torch.logspace(-1, 4, 6) + 500, y))

    def accuracy(**settings):
        run = train(batchnorm, clients, test, rounds=12, **settings)
        assert all(tensor.isfinite().all() for tensor in run.model.state_dict().values())
        return run.accuracy

    flipped, absent = ({"name": name, "fraction": 0.25} for name in ("sign-flip", "absent"))
    assert accuracy(attack=flipped) > accuracy(attack=absent, rule="fedavg") - 0.02 > 0.85
    assert accuracy() > accuracy(rule="fedavg") - 0.01


def test_batchnorm_statistics_are_the_datas_and_a_private_run_gives_the_same_bytes():
    run = train(batchnorm, private=True)
    assert run.model_hash == train(batchnorm).model_hash
    inputs = torch.cat([data.tensors[0] for data in CLIENTS])
    assert torch.allclose(run.model[0].running_mean, inputs.mean(0), atol=0.15)
    assert torch.allclose(run.model[0].running_var, inputs.var(0), rtol=0.15)


def test_one_nan_large_values_and_large_sizes_leave_the_mean_right():
    updates = [np.full(5, 20.0)] * 7 + [np.full(5, np.nan)]
    with fl_chain.LocalFederation(clients=8, rule="mean", sizes=[60_000] * 8) as federation:
        result = federation.aggregate(updates)
    assert result.absent == [7]
    assert result.update == pytest.approx(20, rel=1e-6)


class WithNotes(nn.Linear):
    def get_extra_state(self):
        return {"version": 1}


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        ("_extra_state is not a dense tensor", lambda: WithNotes(6, 4)),
        ("must be a function or a module", "cnn"),
        ("only Flower clients bring their own", None),
    ],
)
def test_a_module_that_cannot_be_committed_is_refused(cause, make):
    with pytest.raises(InputError, match=cause):
        train(make)
