"""Finds the layers that a user has left in `eval()`, so that training leaves them there."""

from torch import nn


def left_in_eval(module: nn.Module) -> dict[str, nn.Module]:
    """Returns the layers that stay in evaluation mode as the module trains, by name.

    The mode of a whole model says nothing of its layers: `from_pretrained` and `simulate` both
    return theirs in `eval()`. Within such a model only frozen running statistics stay as they are.
    """
    whole = [
        name
        for name, layer in module.named_modules()
        if not layer.training and (not name or (_is_pretrained(layer) and _trains(layer)))
    ]
    return {
        name: layer
        for name, layer in module.named_modules()
        if not layer.training
        and (_has_frozen_statistics(layer) or not any(is_within(name, outer) for outer in whole))
    }


def outermost(names: list[str]) -> list[str]:
    """Drops the names of layers that lie inside another of them."""
    return [name for name in names if not name or name.rpartition(".")[0] not in names]


def is_within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def _is_pretrained(layer: nn.Module) -> bool:
    return hasattr(type(layer), "from_pretrained")


def _trains(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters())


def _has_frozen_statistics(layer: nn.Module) -> bool:
    has_weights = next(layer.parameters(), None) is not None
    return getattr(layer, "track_running_stats", False) and has_weights and not _trains(layer)
