"""The settings of a client's local training. This module does not import torch, so that settings
can be checked before torch loads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

REGRESSION_LOSSES = ("mse", "mae", "huber")
LOSSES = ("auto", "cross-entropy", "binary-cross-entropy", *REGRESSION_LOSSES)
# Each optimiser's default learning rate.
OPTIMISERS = {"sgd": 0.1, "adam": 0.001, "adamw": 0.001, "rmsprop": 0.001}
TASKS = ("auto", "classification", "regression")

Loss = str | Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Says how a client trains: the settings `train.*` and `task`, with users' functions loaded."""

    rate: float = OPTIMISERS["sgd"]
    batch: int = 64
    epochs: int = 1
    steps: int | None = None
    optimiser: str | Callable[..., Any] = "sgd"
    momentum: float = 0
    weight_decay: float = 0
    loss: Loss = "auto"
    function: Callable[..., Any] | None = None
    device: str = "auto"
    task: str = "auto"
