"""Measures what the server's momentum gains and costs, for the table in docs/server-step.md.

PYTHONPATH=. python benchmarks/server_step.py [PROBLEM]...
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fl_chain
from examples.batchnorm_cnn import make_model as batchnorm_cnn
from fl_chain.config.settings import ServerSettings
from fl_chain.learning import secret_noise
from fl_chain.learning.data.splits import SPLITS
from fl_chain.learning.models import cnn, mlp
from fl_chain.protocol.draw import draw
from fl_chain.protocol.server_step import ServerStep, Trajectory
from fl_chain.simulation import aggregators

ROUNDS, FIRST_SEED = (3, 5, 20), 100
TABLE = Path(__file__).parent.parent / "examples/tabular/breast_cancer.csv"


Change = Callable[[Tensor], Tensor]


@cache
def mnist() -> list[tuple[Tensor, Tensor]]:
    """12,000 training images and 2,000 test images, with their labels."""
    data: Any = fl_chain.load_data("mnist", clients=5)
    parts = (
        [part[i] for i in range(n)] for part, n in ((data.clients[0], 12_000), (data.test, 2000))
    )
    return [
        (torch.stack([x for x, _ in part]), torch.tensor([int(y) for _, y in part]))
        for part in parts
    ]


def halved(images: Tensor) -> Tensor:
    return nn.functional.avg_pool2d(images, 2)


def shifted(images: Tensor) -> Tensor:
    return halved(images.roll((2, 2), (2, 3)))


def digits(
    seed: int, clients: int, each: int, alpha: float = 0, change: Change = torch.clone
) -> fl_chain.Datasets:
    (images, labels), (test_images, test_labels) = mnist()
    rng = np.random.default_rng(seed)
    chosen = rng.permutation(len(labels))[: clients * each]
    parts = SPLITS["dirichlet" if alpha else "iid"](labels[chosen].numpy(), clients, alpha, rng)
    own = [TensorDataset(change(images[chosen[p]]), labels[chosen[p]]) for p in parts]
    return fl_chain.Datasets(own, TensorDataset(change(test_images), test_labels))


def points(seed: int, features: int, target: Change) -> fl_chain.Datasets:
    """Six clients with 400 normal points each."""
    torch.manual_seed(seed)
    inputs = [torch.randn(count, features) for count in (*[400] * 6, 2000)]
    *own, test = (TensorDataset(x, target(x)) for x in inputs)
    return fl_chain.Datasets(own, test)


def line(x: Tensor) -> Tensor:
    return x.mean(1, keepdim=True) * 3 + 0.3 * torch.randn(len(x), 1)


def curve(x: Tensor) -> Tensor:
    return line(x) + torch.sin(2 * x[:, :1]) + x[:, 1:2] * x[:, 2:3] / 2


def ring(x: Tensor) -> Tensor:
    return torch.gt(x.norm(dim=1), 1.2).long()


def ring_network() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))


def table(seed: int) -> fl_chain.Datasets:
    return fl_chain.load_data(TABLE, label="diagnosis", clients=8, seed=seed)


class Adapted(nn.Module):
    """A frozen layer with a trained one of rank 4 beside it, as in LoRA."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Any:
        return self.base(inputs) + 2 * self.up(self.down(inputs))


@cache
def pretrained() -> Any:
    data, adam = digits(0, 3, 4000, change=halved), {"optimiser": "adam", "rate": 0.003}
    return play(mlp, data, {"train": adam, "rounds": 3, "server.momentum": 0}).model


def adapter() -> nn.Module:
    model = copy.deepcopy(pretrained())
    model.hidden, model.output = Adapted(model.hidden), Adapted(model.output)
    return nn.Sequential(model)


small = partial(digits, change=halved)
# Each problem's count of seeds, its model, its data for a seed, and its settings.
PROBLEMS: dict[str, tuple[int, Any, Callable[[int], fl_chain.Datasets], dict[str, Any]]] = {
    "default": (1, mlp, lambda seed: fl_chain.load_data("mnist", seed=seed), {}),
    "skewed": (5, mlp, lambda seed: small(seed, 8, 600, 0.1), {}),
    "drawn": (20, mlp, lambda seed: small(seed, 40, 300, 0.3), {"invited": 5, "train.batch": 32}),
    "cnn": (3, cnn, lambda seed: digits(seed, 4, 400), {"train.batch": 32}),
    "batchnorm": (3, batchnorm_cnn, lambda seed: digits(seed, 5, 500, 0.5), {"train.batch": 32}),
    "table": (20, mlp, table, {"train.batch": 16, "train.epochs": 3}),
    "rings": (
        5,
        ring_network,
        lambda seed: points(seed, 2, ring),
        {"train.batch": 40, "train.rate": 0.2},
    ),
    "line": (5, lambda: nn.Linear(10, 1), lambda seed: points(seed, 10, line), {"train.batch": 32}),
    "curve": (
        5,
        mlp,
        lambda seed: points(seed, 10, curve),
        {"train.batch": 32, "train.rate": 0.05},
    ),
    "adapter": (
        5,
        adapter,
        lambda seed: digits(seed, 5, 600, 0.5, shifted),
        {"train.optimiser": "adam", "train.rate": 0.01},
    ),
    "dp-sgd": (3, mlp, lambda seed: small(seed, 4, 800), {"privacy.epsilon": 8}),
}


@contextmanager
def heavy_ball() -> Iterator[None]:
    """Always adds `server.momentum` times the last step."""
    with (
        patch.object(ServerStep, "needs_previous", lambda _, commits: commits > 0),
        patch.object(Trajectory, "_share", lambda self, _: self.step.momentum),
    ):
        yield


def draw_by_seed(seed: int, enrolled: int, invited: int, _: bytes, number: int) -> Any:
    """Draws as a round does, but from the seed in place of the model's hash."""
    return draw(enrolled, invited, seed.to_bytes(32, "big"), number)


def play(model: Any, data: fl_chain.Datasets, settings: dict[str, Any]) -> fl_chain.Run:
    usual: dict[str, Any] = {"private": False, "rule": "fedavg", "progress": False}
    return fl_chain.simulate(model, data, **usual | settings)


def scores(problem: str, momentum: float) -> Any:
    """The test accuracy, or R², in % after each of `ROUNDS`, averaged over the seeds."""
    seeds, model, data, settings = PROBLEMS[problem]
    found = []
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        # The same noise of DP-SGD, and the same draws of clients, for every step that is compared.
        noise = SimpleNamespace(urandom=np.random.default_rng(seed).bytes)
        with (
            patch.object(secret_noise, "os", noise),
            patch.object(aggregators, "draw", partial(draw_by_seed, seed)),
        ):
            run = play(model, data(seed), settings | {"seed": seed, "server.momentum": momentum})
        records = (run.rounds[number - 1] for number in ROUNDS)
        found.append([r.r2 if r.accuracy is None else r.accuracy for r in records])
    return 100 * np.array(found).mean(0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    pretrained()  # now, or its training would disturb a run's seeded randomness
    print("problem | seeds | no momentum | the default | a heavy ball, against no momentum")
    for name in sys.argv[1:] or PROBLEMS:
        plain, default = scores(name, 0), scores(name, ServerSettings().momentum)
        with heavy_ball():
            gains = scores(name, 0.7) - plain
        columns = ((plain, ".1f"), (default, ".1f"), (gains, "+.1f"))
        cells = (", ".join(format(value, form) for value in values) for values, form in columns)
        print(name, PROBLEMS[name][0], *cells, sep=" | ", flush=True)
