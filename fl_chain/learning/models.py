"""The built-in models. They take pixels from 0 to 1, or standardised features."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor, nn

from fl_chain.errors import InputError


class _Standardise(nn.Module):
    """Standardises pixels by MNIST's mean and deviation, which speeds up SGD."""

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - 0.1307) / 0.3081


def logistic(shape: Sequence[int] = (1, 28, 28), classes: int = 10) -> nn.Module:
    return nn.Sequential(OrderedDict(flatten=nn.Flatten(), output=nn.Linear(prod(shape), classes)))


def mlp(shape: Sequence[int] = (1, 28, 28), classes: int = 10) -> nn.Module:
    """Builds a network with one hidden layer of 128 units."""
    layers = OrderedDict[str, nn.Module](
        standardise=_Standardise() if len(shape) > 1 else nn.Identity(),
        flatten=nn.Flatten(),
        hidden=nn.Linear(prod(shape), 128),
        activate=nn.ReLU(),
        output=nn.Linear(128, classes),
    )
    return nn.Sequential(layers)


def cnn(shape: Sequence[int] = (1, 28, 28), classes: int = 10) -> nn.Module:
    """Builds a network of two convolutions and two dense layers, for images of at least 16 × 16."""
    if len(shape) != 3 or min(shape[1:]) < 16:
        raise InputError(
            f"the cnn needs images of channels × height × width, at least 16 × 16, but the inputs "
            f"have shape {tuple(shape)}: use model=mlp"
        )
    channels, *sides = shape
    pooled = prod(((side - 4) // 2 - 4) // 2 for side in sides)
    layers = OrderedDict(
        standardise=_Standardise(),
        first=nn.Conv2d(channels, 16, 5),
        pool_first=nn.MaxPool2d(2),
        activate_first=nn.ReLU(),
        second=nn.Conv2d(16, 32, 5),
        pool_second=nn.MaxPool2d(2),
        activate_second=nn.ReLU(),
        flatten=nn.Flatten(),
        hidden=nn.Linear(32 * pooled, 128),
        activate=nn.ReLU(),
        output=nn.Linear(128, classes),
    )
    model = nn.Sequential(layers)
    for convolution in (model[1], model[4]):  # pooling is several times faster in this layout
        convolution.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


MODELS: dict[str, Callable[[Sequence[int], int], nn.Module]] = {
    "logistic": logistic,
    "mlp": mlp,
    "cnn": cnn,
}
