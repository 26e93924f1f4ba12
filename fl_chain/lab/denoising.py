"""Estimates an input from a noised copy, as an attacker would who has data like the victim's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fl_chain.learning.leakage.channel import Channel

# At sharpness 0 a class is modelled as one Gaussian, which gives Wiener's filter. Near 1, it is
# modelled as the attacker's own examples.
SHARPNESSES = (0, 0.7, 0.9, 0.97)
_MAX_EXAMPLES = 3000


@dataclass(frozen=True)
class ClassPrior:
    """The attacker's model of one class: a mixture of Gaussians, one for each of its examples.

    `axes` are the class's principal axes and `places` the examples' coordinates along them, in
    units where the channel's noise is standard.
    """

    channel: Channel
    mean: Tensor
    axes: Tensor
    places: Tensor

    @classmethod
    def of(cls, rows: Tensor, channel: Channel) -> "ClassPrior":
        mean = rows.mean(0)
        centred = channel.whitened(rows[:_MAX_EXAMPLES] - mean)
        axes = torch.linalg.svd(centred, full_matrices=False).Vh.T
        return cls(channel, mean, axes, centred @ axes)

    def posterior_mean(self, noised: Tensor, sharpness: float) -> Tensor:
        """Returns the expected clean inputs, given their noised copies."""
        seen = self.channel.whitened(noised - self.mean) @ self.axes
        spread = (1 - sharpness**2) * self.places.square().mean(0)
        centres, scale = sharpness * self.places, (spread + 1).rsqrt()
        near = (-torch.cdist(seen * scale, centres * scale).square() / 2).softmax(1) @ centres
        return self.mean + self.channel.coloured(
            (near + spread / (spread + 1) * (seen - near)) @ self.axes.T
        )
