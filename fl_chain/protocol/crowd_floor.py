"""The crowd floor, which keeps any one update from standing out in the opened sum.

It is the twin of `CrowdFloor.sol`. With w₁ ≥ w₂ ≥ …, the weights after the first f + 1 must total
at least 2·w₁.
"""

from collections.abc import Sequence

# With finer weights, lattice decoding could unmix a small sum.
MAX_WEIGHT = 2**12


def crowd_floor(proportions: Sequence[int], hostile: int) -> tuple[list[int], bool] | None:
    """Turns a rule's proportions into integer weights that meet the floor, and says whether any was
    capped. Returns None if too few clients have weight."""
    capped = _cap(proportions, hostile)
    largest = max(capped)
    if largest == 0:
        return None
    rounded = [(2 * MAX_WEIGHT * weight + largest) // (2 * largest) for weight in capped]
    weights = _cap(rounded, hostile)
    return weights, capped != list(proportions) or weights != rounded


def meets_floor(weights: Sequence[int], hostile: int) -> bool:
    """Whether, whichever clients are hostile, the others' updates hide one another in the sum."""
    ordered = sorted(weights, reverse=True)
    return sum(ordered[hostile + 1 :]) >= 2 * ordered[0] > 0 and ordered[0] <= MAX_WEIGHT


def _cap(weights: Sequence[int], hostile: int) -> list[int]:
    """Lowers the largest weights to the greatest common cap that meets the floor."""
    leader, *rest = sorted(weights, reverse=True)[hostile + 1 :]
    cap = min((leader + sum(rest)) // 2, sum(rest))
    return [min(weight, cap) for weight in weights]
