"""Takes the steps of one round's local training. No optimiser state outlives a round."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fl_chain.config.recipe import Recipe

Gradients = Sequence[Tensor | None]


class Stepper:
    """Moves parameters by their gradients, with the recipe's optimiser at the rate of round
    `number`. FedProx pulls them towards the values that they have when this is made."""

    def __init__(self, parameters: Sequence[Tensor], recipe: Recipe, number: int) -> None:
        # Half-precision parameters train through float32 copies: in half precision a small step
        # rounds to nothing, and Adam's epsilon to zero.
        self._masters = [p.detach().float() if p.element_size() < 4 else p for p in parameters]
        pairs = zip(parameters, self._masters, strict=True)
        self._halves = [(p, master) for p, master in pairs if p is not master]
        self._rate, self._proximal = recipe.rate_in(number), recipe.proximal
        self._anchors = [master.detach().clone() for master in self._masters if recipe.proximal]
        # torch.optim takes over a second to import, and plain SGD is one line.
        plain = recipe.optimiser == "sgd" and not recipe.momentum and not recipe.weight_decay
        self._optimiser = None if plain else _optimiser(self._masters, recipe, self._rate)

    @torch.no_grad()
    def step(self, gradients: Gradients) -> None:
        """Takes one step on the task's gradients, with FedProx's pull added to them."""
        if self._proximal:
            pairs = zip(self._masters, self._anchors, strict=True)
            pulls = [(master - anchor).mul_(self._proximal) for master, anchor in pairs]
            gradients = [
                pull if gradient is None else pull.add_(gradient)
                for pull, gradient in zip(pulls, gradients, strict=True)
            ]
        self.descend(gradients)

    @torch.no_grad()
    def descend(self, gradients: Gradients) -> None:
        """Takes one step on these gradients alone."""
        optimiser = self._optimiser
        for master, gradient in zip(self._masters, gradients, strict=True):
            if gradient is None:
                continue
            if optimiser:
                master.grad = _as_needed(optimiser, gradient).to(master.dtype)
            else:
                master.add_(gradient, alpha=-self._rate)
        if optimiser:
            optimiser.step()
            optimiser.zero_grad()
        for parameter, master in self._halves:
            parameter.copy_(master)


def _as_needed(optimiser: torch.optim.Optimizer, gradient: Tensor) -> Tensor:
    """SparseAdam takes only sparse gradients, and most other optimisers only dense ones."""
    if isinstance(optimiser, torch.optim.SparseAdam):
        return gradient if gradient.is_sparse else gradient.to_sparse(1)
    return gradient.to_dense()


def _optimiser(parameters: list[Tensor], recipe: Recipe, rate: float) -> torch.optim.Optimizer:
    kinds: dict[object, Callable[..., torch.optim.Optimizer]] = {
        "sgd": torch.optim.SGD,
        "adam": torch.optim.Adam,
        "adamw": torch.optim.AdamW,
        "rmsprop": torch.optim.RMSprop,
    }
    make = kinds[recipe.optimiser] if isinstance(recipe.optimiser, str) else recipe.optimiser
    options = {"momentum": recipe.momentum, "weight_decay": recipe.weight_decay}
    return make(parameters, lr=rate, **{k: v for k, v in options.items() if v})
