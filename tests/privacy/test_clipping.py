"""One example moves a sum of gradients by at most the clipping norm, whatever the module does."""

import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fl_chain.config.recipe import Recipe
from fl_chain.learning.learner import Learner
from fl_chain.learning.models import cnn, mlp
from fl_chain.learning.privacy.clipping import Clipper

CLIP, COUNT = 0.05, 9


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 4)
        self.lstm, self.norm = nn.LSTM(6, 6, batch_first=True), nn.LayerNorm(6)
        self.attention = nn.MultiheadAttention(2, 1, batch_first=True)
        self.embedding, self._forward = nn.Embedding(2, 6), forward

    def forward(self, x):
        return self.head(self._forward(self, x))


def tied():
    module = Custom(lambda m, x: m.second(m.first(x).tanh()))
    module.second.weight = module.first.weight
    return module


def half_frozen():
    module = mlp((6,), 4)
    module.hidden.weight.requires_grad_(False)
    module.output.bias.requires_grad_(False)
    return module


FORWARDS = {
    "mixes the batch": lambda m, x: m.first(x) + 100 * m.second(x).mean(0),
    "calls a layer twice": lambda m, x: m.first(m.first(x).relu_()),
    "borrows a weight": lambda m, x: m.first(x) + 100 * functional.linear(x, m.first.weight),
    "sees several rows": lambda m, x: m.first(torch.stack([x, -2 * x], 1)).tanh().sum(1),
    "branches on its input": lambda m, x: m.first(x) if x.sum() > 0 else m.second(x),
    "is recurrent": lambda m, x: m.lstm(x[:, None])[0][:, 0],
    "attends": lambda m, x: m.attention(*[m.norm(x).view(-1, 3, 2)] * 3)[0].flatten(1),
    "embeds": lambda m, x: m.embedding((x > 0).long()).sum(1),
}
MODULES = {name: lambda f=forward: Custom(f) for name, forward in FORWARDS.items()}
MODULES |= {"tied": tied, "half frozen": half_frozen, "bare": lambda: nn.Linear(6, 4)}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def clipped_sum(module, inputs, targets, clip=CLIP, **recipe):
    learner = Learner(module, Recipe(**recipe))
    examples = learner.examples((inputs, targets), "")
    objective = learner.infer_objective(examples)
    clipper = Clipper(learner, module.train(), objective, examples.batch(torch.arange(1)))
    totals = [torch.zeros_like(parameter) for parameter in learner.trainable]
    clipper.add_clipped(totals, examples, torch.arange(len(examples)), clip)
    return flat(totals)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def plainly(module, inputs, targets, loss=functional.cross_entropy):
    trainable, total = [p for p in module.parameters() if p.requires_grad], 0
    for x, y in zip(inputs, targets, strict=True):
        found = torch.autograd.grad(
            loss(module(x[None]), y[None]), trainable, materialize_grads=True
        )
        total += flat(found) * min(1, CLIP / flat(found).norm())
    return total


@pytest.mark.parametrize("name", MODULES)
def test_the_sum_is_that_of_each_example_alone(name):
    module, data = MODULES[name](), (torch.randn(COUNT, 6), torch.arange(COUNT) % 4)
    assert torch.allclose(clipped_sum(module, *data), plainly(module, *data), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(("make", "clip"), [(mlp, 12), (cnn, 3)])
def test_the_sum_is_opacuss_over_several_chunks(make, clip):
    module = make((1, 16, 16), 4)
    inputs = torch.rand(300, 1, 16, 16) * torch.rand(300, 1, 1, 1)
    ours = clipped_sum(module, inputs, targets := torch.arange(300) % 4, clip)
    assert not torch.allclose(ours, clipped_sum(module, inputs, targets, 1e9), atol=0.01)
    module.to(memory_format=torch.contiguous_format)  # Opacus misreads the channels-last layout
    optimiser = DPOptimizer(
        torch.optim.SGD(module.parameters(), 0),
        noise_multiplier=0,
        max_grad_norm=clip,
        expected_batch_size=1,
    )
    functional.cross_entropy(GradSampleModule(module)(inputs), targets).backward()
    optimiser.step()
    assert torch.allclose(ours, flat(p.grad for p in module.parameters()), atol=1e-3)


@pytest.mark.parametrize("name", ["bare", "mixes the batch", "attends", "is recurrent"])
@pytest.mark.parametrize("value", [1e6, 1e30, torch.inf, torch.nan])
def test_a_wild_example_moves_the_sum_by_the_clip_at_most(name, value):
    module, inputs, targets = MODULES[name](), torch.randn(COUNT, 6), torch.arange(COUNT) % 4
    without = clipped_sum(module, inputs[:-1], targets[:-1])
    inputs[-1] = value
    assert (clipped_sum(module, inputs, targets) - without).norm() <= CLIP * 1.001


def test_a_loss_that_refuses_nan_does_not_give_the_example_away():
    module, inputs = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()), torch.randn(COUNT, 6)
    targets = torch.arange(COUNT) % 2
    without = clipped_sum(module, inputs[:-1], targets[:-1], task="classification")
    inputs[-1] = torch.nan
    assert torch.allclose(clipped_sum(module, inputs, targets, task="classification"), without)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(label_smoothing=0.1, reduction="sum"),
        lambda outputs, targets: functional.cross_entropy(outputs, targets) / outputs.std(),
        lambda outputs, targets: (
            functional.cross_entropy(outputs, targets) * int(targets.max() + 1)
        ),
    ],
)
def test_a_users_loss_sees_one_example_at_a_time(loss):
    module, data = mlp((6,), 4), (torch.randn(COUNT, 6), torch.arange(COUNT) % 4)
    expected = plainly(module, *data, loss)
    assert torch.allclose(clipped_sum(module, *data, loss=loss), expected, atol=1e-6)


def test_a_collate_function_cannot_mix_examples():
    def mixing(examples):
        inputs, targets = torch.utils.data.default_collate(examples)
        return inputs + 100 * (inputs - inputs.mean(0)), targets

    module, data = mlp((6,), 4), (torch.randn(COUNT, 6), torch.arange(COUNT) % 4)
    found = clipped_sum(module, *data, collate=mixing)
    assert torch.allclose(found, plainly(module, *data), atol=1e-6)


def test_an_example_on_which_a_users_loss_fails_counts_for_nothing():
    def loss(outputs, targets):
        return functional.cross_entropy(outputs, targets)

    module, inputs, targets = mlp((6,), 4), torch.randn(COUNT, 6), torch.arange(COUNT) % 4
    targets[-1] = 9
    expected = plainly(module, inputs[:-1], targets[:-1])
    assert torch.allclose(clipped_sum(module, inputs, targets, loss=loss), expected, atol=1e-6)


def test_the_sum_reaches_into_a_re_entrant_checkpoint():
    def forward(module, x):
        return checkpoint(module.first, x.clone().requires_grad_(), use_reentrant=True)

    module, data = Custom(forward), (torch.randn(COUNT, 6), torch.arange(COUNT) % 4)
    found = clipped_sum(module, *data)
    module._forward = lambda m, x: m.first(x)
    assert torch.allclose(found, plainly(module, *data), atol=1e-6)
