"""Works out what steps of DP-SGD cost in privacy, by Opacus's analysis of Rényi differential
privacy. At one *order*, the costs of steps add up, and their total converts to an ε.

Opacus takes seconds to import, so it is loaded on first use.
"""

import warnings
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import inf
from typing import NamedTuple

# Opacus's default orders, and the larger ones that an ε below ½ needs.
ORDERS: list[float] = [
    *(1 + tenth / 10 for tenth in range(1, 100)),
    *range(12, 64),
    96,
    128,
    256,
    512,
    1024,
]
_ORDERS_TO_PLAN_AT = [1.2, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 8, 10, 14, 20, 28, 40, 63, *ORDERS[-5:]]
# The noise multipliers to choose from, ½% apart: from 0.1 to over 100,000.
_NOISES = [float(f"{0.1 * 1.005**rung:.4g}") for rung in range(2800)]


class Steps(NamedTuple):
    """Some steps of DP-SGD, in the form of an entry in the history of Opacus's accountants."""

    noise_multiplier: float
    sample_rate: float
    steps: int


def cost(history: Iterable[Steps], order: float) -> float:
    """Returns the Rényi divergence, at one order, that these steps add up to."""
    return sum(steps * _step_cost(noise, rate, order) for noise, rate, steps in history)


def allowance(epsilon: float, delta: float, order: float) -> float:
    """Returns the greatest cost at this order that still gives (ε, δ). It may be negative."""
    return epsilon - _converted([order], [0], delta)


def epsilon_of(history: Sequence[Steps], delta: float) -> float:
    """Returns the ε that these steps have spent, as Opacus's `RDPAccountant` gives it."""
    if not history:
        return 0
    return max(_converted(ORDERS, [cost(history, order) for order in ORDERS], delta), 0)


def least_noise(step_cost: float, sample_rate: float, order: float) -> float:
    """Returns the least noise multiplier at which one step costs at most `step_cost`, or infinity
    if there is none."""
    rung = bisect_left(_NOISES, True, key=lambda n: _step_cost(n, sample_rate, order) <= step_cost)
    return _NOISES[rung] if rung < len(_NOISES) else inf


def best_order(epsilon: float, delta: float, sample_rate: float, steps: float) -> float:
    """Returns the order at which so many steps need the least noise to stay within (ε, δ)."""
    best, least = _ORDERS_TO_PLAN_AT[-1], inf
    for order in _ORDERS_TO_PLAN_AT:
        if (allowed := allowance(epsilon, delta, order)) > 0:
            if (noise := least_noise(allowed / steps, sample_rate, order)) > least:
                break  # it only rises from here, and large orders are slow to work out
            best, least = order, noise
    return best


@lru_cache(maxsize=1 << 17)
def _step_cost(noise: float, sample_rate: float, order: float) -> float:
    from opacus.accountants.analysis.rdp import compute_rdp

    return float(compute_rdp(q=sample_rate, noise_multiplier=noise, steps=1, orders=[order])[0])


def _converted(orders: Sequence[float], costs: Sequence[float], delta: float) -> float:
    from opacus.accountants.analysis.rdp import get_privacy_spent

    with warnings.catch_warnings(action="ignore"):  # that the best order is the first or the last
        return float(get_privacy_spent(orders=orders, rdp=costs, delta=delta)[0])
