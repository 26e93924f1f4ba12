"""Checks the functions that a user gives for training, and calls their `train.function`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fl_chain.config.functions import takes
from fl_chain.config.recipe import Recipe
from fl_chain.errors import InputError

_ARGUMENTS = {
    "loss": ("the model's outputs", "the targets"),
    "collate": ("a list of examples",),
    "step": ("the model", "a batch"),
    "evaluate": ("the model", "a dataset"),
}


def check_training(recipe: Recipe) -> None:
    """Refuses a user's function that cannot be called, or that a setting cannot reach."""
    for name, arguments in _ARGUMENTS.items():
        given = getattr(recipe, name)
        if given is not None and not isinstance(given, str) and not takes(given, *arguments):
            raise InputError(f"train.{name} must take {' and '.join(arguments)}")
    if recipe.function is None or _config_for(recipe.function, {}) != ((), {}):
        return
    if not takes(recipe.function, "model", "dataset"):
        raise InputError("train.function must take the model, a dataset and, if it likes, a config")
    if setting := recipe.round_setting:
        raise InputError(
            f"{setting} reaches a train.function through its config: give it a third argument, and "
            'use config["rate"] and config["proximal"]'
        )


def run_training(
    recipe: Recipe, module: nn.Module, dataset: Any, number: int, device: torch.device
) -> nn.Module:
    """Has the recipe's function train `module` in round `number`. Returns the trained module."""
    assert recipe.function is not None
    config = {
        "round": number,
        "device": device,
        "rate": recipe.rate_in(number),
        "batch": recipe.batch,
        "epochs": recipe.epochs,
        "proximal": recipe.proximal or 0.0,
    }
    arguments, keywords = _config_for(recipe.function, config)
    trained = recipe.function(module, dataset, *arguments, **keywords)
    return trained if isinstance(trained, nn.Module) else module


def _config_for(
    function: Callable[..., Any], config: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Passes the config as a required third argument, whatever its name. An optional argument gets
    it only if it is named `config`, since `epochs=1` means something else."""
    if not takes(function, "model", "dataset") and takes(function, "model", "dataset", config):
        return (config,), {}
    return (), {"config": config} if "config" in inspect.signature(function).parameters else {}
