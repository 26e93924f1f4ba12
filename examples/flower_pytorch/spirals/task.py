"""The network, the data and the scores."""

import torch
from torch import Tensor, nn


def network() -> nn.Module:
    layers = nn.Linear(2, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(48, 3))


def spirals(seed: int, count: int = 300) -> tuple[Tensor, Tensor]:
    """Noisy points, and the arm on which each lies."""
    generator = torch.Generator().manual_seed(seed)
    arms = torch.randint(3, (count,), generator=generator)
    radii = 0.1 + torch.rand(count, generator=generator)
    angles = 4 * radii + arms * 2 * torch.pi / 3 + 0.2 * torch.randn(count, generator=generator)
    return radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1), arms


@torch.no_grad()
def scores(state: dict[str, Tensor], points: Tensor, arms: Tensor) -> dict[str, float]:
    net = network().eval()
    net.load_state_dict(state)
    outputs = net(points)
    return {
        "accuracy": (outputs.argmax(1) == arms).float().mean().item(),
        "loss": nn.functional.cross_entropy(outputs, arms).item(),
    }
