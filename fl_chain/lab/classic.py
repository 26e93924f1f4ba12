"""Attacks that follow a fixed formula, whatever the rule. μ and σ are the mean and the deviation of
the honest updates, coordinate by coordinate."""

from collections.abc import Callable

import numpy as np

from fl_chain.lab.geometry import squared_distances
from fl_chain.lab.poison import BACKDOOR, FLIP_LABELS
from fl_chain.lab.view import View
from fl_chain.protocol.encoding import Floats


def absent(view: View) -> None:
    """Sends nothing, so the honest clients train alone. That gives the ceiling for any rule."""


def label_flip(view: View) -> Floats:
    """Trains with each class y relabelled as classes − 1 − y."""
    return view.train(FLIP_LABELS)


def backdoor(view: View) -> Floats:
    """Trains a backdoor in, and scales the updates up so that they would replace FedAvg's mean
    (Bagdasaryan et al.)."""
    return view.train(BACKDOOR) * (view.count + len(view.known)) / view.count


def quiet_backdoor(view: View) -> Floats:
    """Trains a backdoor in, and sends the updates unscaled."""
    return view.train(BACKDOOR)


def sign_flip(view: View) -> Floats:
    """Sends the opposite of each attacker's honest update."""
    return -view.train(None)


def gaussian(view: View) -> Floats:
    """Sends μ plus Gaussian noise of deviation 5σ."""
    return view.mean + 5 * view.deviation * view.noise()


def ipm(view: View) -> Floats:
    """Sends −2μ: inner-product manipulation (Xie, Koyejo and Gupta)."""
    return view.copies(-2 * view.mean)


def alie(view: View) -> Floats:
    """Sends μ − 1.5σ: A Little Is Enough (Baruch, Baruch and Goldberg)."""
    return view.copies(view.mean - 1.5 * view.deviation)


def mimic(view: View) -> Floats:
    """Copies one honest client's update, to over-represent its data (Karimireddy, He and Jaggi)."""
    return view.copies(view.honest[0])


def min_max(view: View) -> Floats:
    """Sends μ − γ·σ, no farther from any honest update than two of those are apart (Shejwalkar and
    Houmansadr)."""
    return _as_far_as_honest(view, np.max)


def min_sum(view: View) -> Floats:
    """Sends μ − γ·σ, with a sum of squared distances to the honest updates that is no more than an
    honest one's (Shejwalkar and Houmansadr)."""
    return _as_far_as_honest(view, np.sum)


def _as_far_as_honest(view: View, total: Callable[[Floats], float]) -> Floats:
    """Returns μ − γ·σ with the largest γ for which `total`, of its squared distances to the honest
    updates, is no more than it is for some honest update."""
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
