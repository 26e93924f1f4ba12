"""The settings of a client's local training. This module does not import torch, so that settings
can be checked before torch loads."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

from fl_chain.config.schedules import Schedule
from fl_chain.errors import InputError

REGRESSION_LOSSES = ("mse", "mae", "huber")
CLASSIFICATION_LOSSES = ("cross-entropy", "binary-cross-entropy")
LOSSES = ("auto", "model", *CLASSIFICATION_LOSSES, *REGRESSION_LOSSES)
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
    proximal: float | None = None
    schedule: Schedule | None = None
    horizon: int | None = None
    loss: Loss = "auto"
    outputs: str | None = None
    class_axis: int | None = None
    ignore_index: int | None = None
    collate: Callable[..., Any] | None = None
    step: Callable[..., Any] | None = None
    evaluate: Callable[..., Any] | None = None
    function: Callable[..., Any] | None = None
    device: str = "auto"
    task: str = "auto"

    @property
    def round_setting(self) -> str | None:
        """Names a setting in use that a training loop of the user's would have to apply itself."""
        return "train.proximal" if self.proximal else "train.schedule" if self.schedule else None

    def rate_in(self, number: int) -> float:
        """The learning rate of round `number`. Past the schedule's horizon it stays as it was."""
        if self.schedule is None or self.horizon is None:
            return self.rate
        try:
            factor = float(self.schedule(min(number, self.horizon), self.horizon))
        except (TypeError, ValueError, ArithmeticError, LookupError) as error:
            raise InputError(
                "train.schedule must take the round and the count of rounds, and return a factor "
                f"of train.rate, but in round {number}: {error}"
            ) from error
        if not 0 < factor < inf:
            raise InputError(f"train.schedule must be positive, but is {factor} in round {number}")
        return self.rate * factor
