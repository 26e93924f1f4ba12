"""Builds the optimiser for local training. No optimiser state outlives a round."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fl_chain.config.recipe import Recipe

Step = Callable[[Sequence[Tensor | None]], None]


def stepper(parameters: Sequence[Tensor], recipe: Recipe) -> Step:
    """Returns a function that takes the parameters' gradients and makes one optimiser step."""
    # Half-precision parameters train through float32 copies: in half precision a small step rounds
    # to nothing, and Adam's epsilon to zero.
    masters = [p.detach().float() if p.element_size() < 4 else p for p in parameters]
    halves = [(p, m) for p, m in zip(parameters, masters, strict=True) if p is not m]
    # torch.optim takes over a second to import, and plain SGD is one line.
    plain = recipe.optimiser == "sgd" and not recipe.momentum and not recipe.weight_decay
    optimiser = None if plain else _optimiser(masters, recipe)

    @torch.no_grad()
    def step(gradients: Sequence[Tensor | None]) -> None:
        for master, gradient in zip(masters, gradients, strict=True):
            if optimiser:
                master.grad = None if gradient is None else gradient.to_dense().to(master.dtype)
            elif gradient is not None:
                master.add_(gradient, alpha=-recipe.rate)
        if optimiser:
            optimiser.step()
            optimiser.zero_grad()
        for parameter, master in halves:
            parameter.copy_(master)

    return step


def _optimiser(parameters: list[Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    kinds: dict[object, Callable[..., torch.optim.Optimizer]] = {
        "sgd": torch.optim.SGD,
        "adam": torch.optim.Adam,
        "adamw": torch.optim.AdamW,
        "rmsprop": torch.optim.RMSprop,
    }
    make = kinds[recipe.optimiser] if isinstance(recipe.optimiser, str) else recipe.optimiser
    options = {"momentum": recipe.momentum, "weight_decay": recipe.weight_decay}
    return make(parameters, lr=recipe.rate, **{k: v for k, v in options.items() if v})
