"""The crowd floor, which keeps any one update from standing out in the opened sum.

It is the twin of `CrowdFloor.sol`. With w₁ ≥ w₂ ≥ …, the squares of the weights after the first
f + 1 must total at least 2·w₁². Contracts of version 1 ask that of the weights themselves, which is
less; `squares=False` gives their floor.
"""

from collections.abc import Sequence
from math import isqrt

# With finer weights, lattice decoding could unmix a small sum.
MAX_WEIGHT = 2**12
# Solidity squares no more bits than this, so that a hundred squares fit one word.
_SQUARED_BITS = 120


def crowd_floor(
    proportions: Sequence[int], hostile: int, *, squares: bool = True
) -> tuple[list[int], list[int]] | None:
    """Turns a rule's proportions into integer weights that meet the floor, and gives the positions
    that had to be lowered. None if fewer than f + 3 are positive."""
    cap = _cap_squares if squares else _cap_sums
    capped = cap(proportions, hostile)
    largest = max(capped)
    if largest == 0:
        return None
    rounded = [(2 * MAX_WEIGHT * weight + largest) // (2 * largest) for weight in capped]
    weights = cap(rounded, hostile)
    lowered = (capped[i] < given or weights[i] < rounded[i] for i, given in enumerate(proportions))
    return weights, [i for i, is_lowered in enumerate(lowered) if is_lowered]


def meets_floor(weights: Sequence[int], hostile: int, *, squares: bool = True) -> bool:
    """Whether, whichever clients are hostile, the others' updates hide one another in the sum."""
    terms = sorted((weight**2 if squares else weight for weight in weights), reverse=True)
    return sum(terms[hostile + 1 :]) >= 2 * terms[0] > 0 and max(weights) <= MAX_WEIGHT


def _cap_squares(weights: Sequence[int], hostile: int) -> list[int]:
    """Lowers the largest weights to the greatest common cap that meets the floor."""
    leader, *rest = sorted(weights, reverse=True)[hostile + 1 :]
    shift = max(rest[0].bit_length() - _SQUARED_BITS, 0)
    cap = isqrt(_greatest_cap((leader >> shift) ** 2, sum((w >> shift) ** 2 for w in rest)))
    if max(weights) >> shift <= cap:
        return list(weights)
    return [min(weight, cap << shift) for weight in weights]


def _cap_sums(weights: Sequence[int], hostile: int) -> list[int]:
    leader, *rest = sorted(weights, reverse=True)[hostile + 1 :]
    cap = _greatest_cap(leader, sum(rest))
    return [min(weight, cap) for weight in weights]


def _greatest_cap(leader: int, rest: int) -> int:
    """`leader` is the largest term after the first f + 1, and `rest` the total of those after it.
    A cap c ≥ leader needs leader + rest ≥ 2c; a lower one caps the leader too, and needs rest ≥ c.
    """
    return min((leader + rest) // 2, rest)
