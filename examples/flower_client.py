"""A Flower client, as Flower's own simulation would run it. Nothing but the last lines is ours.

pip install ".[flower]"
python examples/flower_client.py
fl-chain simulate --set flower.client=examples/flower_client.py:client_fn --set clients=6
"""

from typing import Any

import torch
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.common import NDArrays
from torch import nn


def rings(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points, and whether each lies outside a circle."""
    points = torch.randn(400, 2, generator=torch.Generator().manual_seed(seed))
    return points, (points.norm(dim=1) > 1.2).long()


class RingClient(NumPyClient):
    def __init__(self, partition: int, rate: float) -> None:
        self.net = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
        self.train_set, self.test_set, self.rate = rings(partition), rings(-1 - partition), rate

    def get_parameters(self, config: dict[str, Any]) -> NDArrays:
        return [tensor.numpy() for tensor in self.net.state_dict().values()]

    def set_parameters(self, parameters: NDArrays) -> None:
        tensors = map(torch.tensor, parameters)
        self.net.load_state_dict(dict(zip(self.net.state_dict(), tensors, strict=True)))

    def fit(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[NDArrays, int, Any]:
        self.set_parameters(parameters)
        self.net.train()
        optimiser = torch.optim.SGD(self.net.parameters(), lr=self.rate)
        points, labels = self.train_set
        for batch in torch.randperm(len(labels)).chunk(10):
            optimiser.zero_grad()
            torch.autograd.backward(
                nn.functional.cross_entropy(self.net(points[batch]), labels[batch])
            )
            optimiser.step()
        return self.get_parameters({}), len(labels), {}

    def evaluate(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[float, int, Any]:
        self.set_parameters(parameters)
        points, labels = self.test_set
        with torch.no_grad():
            scores = self.net.eval()(points)
        accuracy = (scores.argmax(1) == labels).float().mean().item()
        return (
            nn.functional.cross_entropy(scores, labels).item(),
            len(labels),
            {"accuracy": accuracy},
        )


def client_fn(context: Context) -> Client:
    rate = float(context.run_config.get("learning-rate", 0.2))
    return RingClient(int(context.node_config["partition-id"]), rate).to_client()


if __name__ == "__main__":
    import fl_chain

    torch.manual_seed(0)
    fl_chain.simulate(None, [RingClient(partition, 0.2) for partition in range(6)], rounds=8)
