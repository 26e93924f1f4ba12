"""A module trains here as it does in a plain PyTorch loop."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from fl_chain.config.recipe import Recipe
from fl_chain.learning.first_model import pack_first_model
from fl_chain.learning.learner import Learner
from fl_chain.learning.randomness import secret
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.training.datasets import Datasets
from fl_chain.training.workload import build_workload
from tests.learning.toys import CLIENTS, TEST, Calls, mapped, one_step, train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:None of the inputs")
X, Y = TEST.tensors


def checkpointed(reentrant):
    def forward(module, x):
        hidden = x.clone().requires_grad_()
        return checkpoint(module.first, hidden, use_reentrant=reentrant) + module.second(x)

    return Calls(forward)


def with_layers_in_eval():
    frozen = nn.BatchNorm1d(6).requires_grad_(False).eval()
    layers = [frozen, nn.Dropout(0.5).eval(), nn.Linear(6, 4), nn.BatchNorm1d(4).eval()]
    return nn.Sequential(*layers)


MODULES = {
    "re-entrant checkpoint": lambda: checkpointed(True),
    "checkpoint": lambda: checkpointed(False),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(6, 4)),
    "older weight norm": lambda: nn.utils.weight_norm(nn.Linear(6, 4)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(6, 4)),
    "older spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(6, 4)),
    "layers in eval": with_layers_in_eval,
}


@pytest.mark.parametrize("name", MODULES)
def test_a_step_is_plain_pytorchs(name):
    torch.manual_seed(0)
    one_step(MODULES[name](), TEST, lambda module: functional.cross_entropy(module(X), Y))


def test_sparse_gradients_step_as_they_are():
    start = nn.Embedding(5, 4, sparse=True)
    one_step(start, (Y, Y), lambda module: functional.cross_entropy(module(Y), Y))


@pytest.mark.parametrize("norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_on_one_output_turns_no_client_away(norm):
    data = mapped(lambda x, y: (x, y > 1))
    run = train(lambda: norm(nn.Linear(6, 1)), *data, **{"train.rate": 1})
    assert ([record.absent for record in run.rounds], run.accuracy > 0.8) == ([[]] * 4, True)


class Averaged(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("average", self.weight.detach().clone())

    def forward(self, x):
        if self.training:
            self.average.lerp_(self.weight.detach(), 0.5)
        return super().forward(x)


def test_a_buffer_that_follows_the_weights_is_no_constant():
    start = Averaged()
    assert (train(start).model.average - start.average).norm() > 0.1


def test_no_poisoner_moves_statistics_that_are_left_in_eval(capsys):
    given = {"attack": {"name": "gaussian"}, "rule": "fedavg", "progress": True}
    run = train(with_layers_in_eval, rounds=1, **given)
    assert (run.model[3].running_mean.tolist(), run.model[3].running_var.tolist()) == (
        [0] * 4,
        [1] * 4,
    )
    assert "left in eval(): 0, 1, 3" in capsys.readouterr().out


def test_a_whole_model_in_eval_trains_but_for_its_frozen_statistics():
    start = with_layers_in_eval().eval()
    trained = train(start, rounds=1).model
    assert (trained[0].running_mean.any(), trained[3].running_mean.any()) == (False, True)


def test_lazy_layers_get_the_same_weights_in_a_simulation_and_a_deployed_client():
    def first(**given):
        settings = SimulationSettings.of(given)
        return build_workload(settings, lambda: nn.LazyLinear(4), Datasets(CLIENTS, None)).first

    with secret():
        deployed = first()
    own = first(train=lambda model, dataset: None)
    assert deployed.hash == first().hash == own.hash


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("hidden", torch.zeros(4), persistent=False)
        self.calls, self.seen, self.total = 0, [], torch.zeros(())

    def forward(self, x):
        self.hidden += x[0, :4]
        self.total += x.mean()
        self.calls += 1
        self.seen.append(x)
        return super().forward(x * self.total * len(self.seen) / self.calls**2) + self.hidden


def freezing(model, dataset):
    functional.cross_entropy(model(X), Y).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.bias.requires_grad_(False)


@pytest.mark.parametrize("function", [None, freezing])
def test_nothing_passes_from_one_client_to_the_next(function):
    learner = Learner(Remembering(), Recipe(function=function))
    first, second = (learner.examples(data, "its data") for data in CLIENTS[:2])
    learner.infer_objective(first)
    model = pack_first_model(learner, first).model

    def update(examples):
        torch.manual_seed(0)
        return learner.train(model, examples, 1).tolist()

    before = update(first)
    update(second)
    learner.score(model, second)
    assert update(first) == before
    assert (learner.module.calls, learner.module.seen, learner.module.total) == (0, [], 0)
