"""Tells a mark owner whether its mark is taking, and about how many rounds it needs."""

from math import ceil
from statistics import NormalDist

from fl_chain.watermark.spread import warm_up
from fl_chain.watermark.verification import THRESHOLD

# About what a claim needs of a whole key's p-value, once the claimant's choices are counted.
CLAIMABLE = 2.0**-80
# A mark's lean, in standard deviations, grows about as this power of the rounds that it has had.
_GROWTH = 0.7
# An unmarked model seldom leans more than this.
_FIRST_SIGN = 2


def outlook(p_value: float, first: int, now: int) -> str:
    """Describes a mark that has this p-value in model `now`, and went into those from `first` on.
    Models count from 1."""
    if p_value < CLAIMABLE:
        return "verifies, and is strong enough for a claim"
    lean, had = _lean(p_value), sum(map(warm_up, range(first, now + 1)))
    if had < 1:
        return "has only just begun"

    def round_of(goal: float) -> int:
        needed: float = had * (_lean(goal) / max(lean, _FIRST_SIGN)) ** (1 / _GROWTH)
        return now + ceil(needed - had)

    if lean < _FIRST_SIGN:
        return f"does not show yet: expect it to need more than {round_of(THRESHOLD)} rounds"
    claim = f"strong enough for a claim by about round {round_of(CLAIMABLE)}"
    if p_value < THRESHOLD:
        return f"verifies, and should be {claim}"
    return f"is taking: it should verify by about round {round_of(THRESHOLD)}, and be {claim}"


def _lean(p_value: float) -> float:
    """The standard deviations that give this p-value, which is twice a tail."""
    return -NormalDist().inv_cdf(p_value / 2)
