"""Attacks with a fixed recipe. μ and σ are the honest updates' coordinate mean and deviation."""

from collections.abc import Callable

import numpy as np

from fl_chain.lab.geometry import squared_distances
from fl_chain.lab.poison import BACKDOOR, FLIP_LABELS
from fl_chain.lab.view import View
from fl_chain.protocol.encoding import Floats


def absent(view: View) -> None:
    """Leaves the honest clients alone: the ceiling for any rule."""


def label_flip(view: View) -> Floats:
    return view.train(FLIP_LABELS)


def backdoor(view: View) -> Floats:
    """Scaled up so that the attackers' updates would replace FedAvg's (Bagdasaryan et al.)."""
    return view.train(BACKDOOR) * (view.count + len(view.known)) / view.count


def quiet_backdoor(view: View) -> Floats:
    return view.train(BACKDOOR)


def sign_flip(view: View) -> Floats:
    return -view.train(None)


def gaussian(view: View) -> Floats:
    return view.mean + 5 * view.deviation * view.noise()


def ipm(view: View) -> Floats:
    """Inner-product manipulation (Xie, Koyejo and Gupta)."""
    return view.copies(-2 * view.mean)


def alie(view: View) -> Floats:
    """A Little Is Enough (Baruch, Baruch and Goldberg)."""
    return view.copies(view.mean - 1.5 * view.deviation)


def mimic(view: View) -> Floats:
    """All copy one honest client, to over-represent its data (Karimireddy, He and Jaggi)."""
    return view.copies(view.honest[0])


def min_max(view: View) -> Floats:
    """No farther from any honest update than two of those are apart (Shejwalkar and Houmansadr)."""
    return _as_far_as_honest(view, np.max)


def min_sum(view: View) -> Floats:
    """Likewise, by the sum of squared distances."""
    return _as_far_as_honest(view, np.sum)


def _as_far_as_honest(view: View, total: Callable[[Floats], float]) -> Floats:
    """μ − γ·σ with the largest γ whose squared distances `total` no more than an honest one's."""
    limit = max(map(total, squared_distances(view.honest)))
    offsets, sigma = view.honest - view.mean, view.deviation
    constant, linear = np.einsum("ij,ij->i", offsets, offsets), 2 * offsets @ sigma
    square = sigma @ sigma
    low, high = 0.0, 2 * float(np.sqrt(limit / square)) if square else 0.0
    for _ in range(50):
        middle = (low + high) / 2
        fits = total(constant + linear * middle + square * middle**2) <= limit
        low, high = (middle, high) if fits else (low, middle)
    return view.copies(view.mean - low * sigma)
