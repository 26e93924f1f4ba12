"""Reconstructs training inputs from an update: exactly from a dense first layer, or by search."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

_DLG_STEPS, _INVERTING_STEPS = 120, 300
_SMOOTHNESS = 0.02

# An attack takes a module, its gradient, the examples' labels, one input's shape, and how widely
# inputs vary. It returns candidate inputs, or None if it does not apply to the module.
Inversion = Callable[[nn.Module, Sequence[Tensor], Tensor, Sequence[int], float], Tensor | None]


def analytic(
    module: nn.Module,
    gradients: Sequence[Tensor],
    labels: Tensor,
    shape: Sequence[int],
    spread: float,
) -> Tensor | None:
    """Reads inputs off the gradient of a dense first layer; None if the module has no such layer.

    A row of the weights' gradient, divided by that entry of the bias's gradient, is the layer's
    input: that of the one example that reached the unit, or a mix of several.
    """
    layer = next((m for m in module.modules() if list(m.parameters(recurse=False))), None)
    if not isinstance(layer, nn.Linear) or layer.in_features != torch.Size(shape).numel():
        return None
    if layer.bias is None or not layer.weight.requires_grad:
        return None
    rows, biases = gradients[0], gradients[1]
    if len(labels) == 1:  # by least squares over all units
        seen = (biases @ rows / biases.square().sum().clamp(min=1e-30))[None]
    else:
        seen = (rows / biases[:, None])[biases.abs() > biases.abs().max() / 100]
    # Whatever comes before the layer is taken to scale and shift each feature.
    layer_inputs: list[Tensor] = []
    with (
        layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0])),
        torch.no_grad(),
    ):
        module(torch.stack([torch.zeros(tuple(shape)), torch.ones(tuple(shape))]))
    zero, one = layer_inputs[0].flatten(1)
    return torch.reshape((seen - zero) / (one - zero), (-1, *shape))


def dlg(
    module: nn.Module,
    gradients: Sequence[Tensor],
    labels: Tensor,
    shape: Sequence[int],
    spread: float,
) -> Tensor:
    """Searches by L-BFGS for the inputs whose gradient is nearest the given one (Zhu, Liu and Han,
    2019).

    An update's norm is public but its learning rate is not, so the gradients are compared at unit
    length.
    """
    guess, target = _start(labels, shape, spread), _unit(gradients)
    optimiser = torch.optim.LBFGS(
        [guess],
        max_iter=_DLG_STEPS,
        history_size=20,
        line_search_fn="strong_wolfe",
        tolerance_grad=0,
    )

    def distance() -> Tensor:
        loss = 100 * (_unit(_gradients(module, guess, labels)) - target).square().sum()
        (guess.grad,) = torch.autograd.grad(loss, guess)
        return loss.detach()

    optimiser.step(distance)  # type: ignore[no-untyped-call]
    return guess.detach().nan_to_num()


def inverting_gradients(
    module: nn.Module,
    gradients: Sequence[Tensor],
    labels: Tensor,
    shape: Sequence[int],
    spread: float,
) -> Tensor:
    """Searches for the inputs that minimise 1 − the gradients' cosine, plus total variation, by
    Adam on the signs of that loss's gradient (Geiping, Bauermeister, Dröge and Moeller, 2020)."""
    guess, target = _start(labels, shape, spread), _unit(gradients)
    optimiser = torch.optim.Adam([guess], lr=spread / 3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _INVERTING_STEPS)
    for _ in range(_INVERTING_STEPS):
        loss = 1 - _unit(_gradients(module, guess, labels)) @ target
        for axis in (-1, -2) if len(shape) > 1 else ():
            loss = loss + _SMOOTHNESS * guess.diff(dim=axis).abs().mean()
        guess.grad = torch.autograd.grad(loss, guess)[0].sign()
        optimiser.step()
        schedule.step()
    return guess.detach().nan_to_num()


INVERSIONS: dict[str, Inversion] = {
    "analytic": analytic,
    "dlg": dlg,
    "inverting": inverting_gradients,
}


def _start(labels: Tensor, shape: Sequence[int], spread: float) -> Tensor:
    return (torch.rand(len(labels), *shape) * spread).requires_grad_()


def _gradients(module: nn.Module, inputs: Tensor, labels: Tensor) -> Sequence[Tensor]:
    loss = nn.functional.cross_entropy(module(inputs), labels)
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return torch.autograd.grad(loss, trainable, create_graph=True, materialize_grads=True)


def _unit(gradients: Sequence[Tensor]) -> Tensor:
    return nn.functional.normalize(torch.cat([gradient.flatten() for gradient in gradients]), dim=0)
