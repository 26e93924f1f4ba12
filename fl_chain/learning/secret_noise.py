"""Draws noise and samples that no seed can reproduce. Each draw expands a key that the operating
system gives and that is then forgotten."""

import os
from math import pi

import numpy as np
import torch
from torch import Tensor

from fl_chain.sharing.prg import Stream


def secret_normal(count: int) -> Tensor:
    """Draws standard normal values, by the Box–Muller transform."""
    half, stream = -(-count // 2), Stream(os.urandom(32))
    # With 63 bits for the radius the tails reach 9.4 deviations. With 31 they would end at 6.7, and
    # a value beyond the end would betray the example that put it there.
    radius = torch.from_numpy(stream.words(half).view(np.int64)).float()
    radius.abs_().add_(0.5).mul_(2.0**-63).log_().clamp_(max=0).mul_(-2).sqrt_()
    angle = torch.from_numpy(stream.read(4 * half).view(np.int32)).float().mul_(pi * 2.0**-31)
    values = torch.empty(2, half, dtype=torch.float32)
    torch.cos(angle, out=values[0])
    torch.sin(angle, out=values[1])
    return values.mul_(radius).view(-1)[:count]


def secret_sample(count: int, chance: float) -> Tensor:
    """Draws a Poisson sample: each index below `count` is in it with this `chance`, whatever
    becomes of the others. It may be empty."""
    draws = Stream(os.urandom(32)).words(count) >> 1
    return torch.from_numpy(np.flatnonzero(draws < int(chance * 2**63)))
