"""The default rule, `spectral`: the twin of `Spectral.sol`, step for step. docs/filter.md says why
it works.

Values are in fixed point with 14 fractional bits, so `FULL` stands for 1. Every division is of
non-negative numbers, or an arithmetic shift, so both languages round alike.
"""

from dataclasses import dataclass
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from fl_chain.protocol.encoding import ONE, UNIT
from fl_chain.protocol.verdict import Cohort, Verdict
from fl_chain.sharing.field import Integers

BITS = 14
FULL = 1 << BITS
PASSES = 4
# Distances from the crowd, in 256ths of a deviation. Within the first a client rejoins the crowd;
# beyond the last it is flagged.
LIMITS = (896, 1152)
# No deviation counts as less than this: 0.004 in a cosine, 0.8% in a norm.
LEAST_DEVIATION = FULL >> 8
# A client is flagged when its `echoes`, a count of its near-copies, is this many times the usual.
CLONE_RATIO = 3
# Below this skew, the clients' data counts as evenly split.
EVEN_SKEW = FULL // 4

Members = NDArray[np.bool_]


def spectral(cohort: Cohort) -> Verdict:
    """Flags the outliers, discounts noise, copies and disagreement, and lowers the weights along
    the directions of most variance. The step is the median norm of the unflagged clients."""
    count, hostile, trusted = len(cohort.norms), cohort.hostile, cohort.trusted
    likeness = _Likeness.of(cohort)
    scores, crowd = _screen(likeness, list(cohort.norms), trusted)
    weights = _discount(likeness, crowd, scores, trusted)
    blend = _peel(likeness, weights, max(2 * (count - 2 * hostile), 2 * hostile + 5) * FULL // 2)
    step = _median([norm for i, norm in enumerate(cohort.norms) if i not in scores])
    return Verdict(blend, step, scores)


@dataclass(frozen=True)
class _Likeness:
    """How alike the clients' directions are: the twin of `Likeness.sol`."""

    # The cosine of each pair, with 0 on the diagonal.
    cosines: Integers
    # The squared length of the part of each direction that others have too, judged by the nearest
    # of them. The rest may be noise, added to hide behind.
    shared: Integers
    # The median of `shared`, and its (f + 1)th smallest value, which f copiers cannot raise.
    typical_shared: int
    low_shared: int
    # A soft count of each client's near-copies, itself included, with private noise discounted.
    echoes: Integers
    # The sum of each client's squared cosines.
    energy: Integers

    @classmethod
    def of(cls, cohort: Cohort) -> "_Likeness":
        distances = cohort.measurements.squared_distances.astype(np.int64)
        cosines = FULL - distances // (2 * UNIT**2 >> BITS)
        np.fill_diagonal(cosines, 0)
        shared = np.maximum(cosines.max(axis=1), 3 * -cosines.min(axis=1) // 10) + 2
        inverse = (1 << 24) // shared
        overlap = np.maximum(cosines, 0) ** 2 * inverse * inverse[:, None] >> 48 - BITS
        echoes = FULL + ((overlap**4).sum(axis=1) >> 3 * BITS)
        energy = (cosines**2).sum(axis=1)
        low = sorted(shared.tolist())[len(shared) - cohort.trusted]
        return cls(cosines, shared, _median(shared.tolist()), low, echoes, energy)


@dataclass(frozen=True)
class _Crowd:
    """Each client's agreement with the crowd, which is the set of typical clients.

    `usual` and `deviation` are the mean and deviation of the agreement within the crowd. `skew`
    estimates how uneven the data is: by how much more clients resemble their nearest neighbour than
    the crowd.
    """

    agreement: Integers
    usual: int
    deviation: int
    skew: int

    @classmethod
    def of(cls, likeness: _Likeness, members: Members) -> "_Crowd":
        agreement = _agreement(likeness, members)
        usual, deviation = _moments(agreement[members])
        return cls(agreement, usual, deviation, max(likeness.low_shared + 2 * FULL - usual, 0))


def _screen(likeness: _Likeness, norms: list[int], trusted: int) -> tuple[dict[int, int], _Crowd]:
    """Finds the outliers: the clients far from the crowd in norm, or in agreement with it. Returns
    their scores by position, which are distances in deviations, and the crowd's statistics."""
    median = _median(norms)
    # Each norm relative to the median, squeezed into 0 to 2 so that no huge one dominates.
    sizes = np.array([2 * FULL * norm // (norm + median) for norm in norms])
    agreement = _agreement(likeness, np.ones(len(norms), np.bool_))
    oddness = 2 * _rough_oddness(sizes, trusted) + _rough_oddness(agreement, trusted)
    oddness = _oddness(likeness, sizes, _least_odd(oddness, trusted))
    crowd = _least_odd(oddness, trusted)
    for limit in LIMITS:
        before, size = crowd, int(crowd.sum())
        oddness = _oddness(likeness, sizes, before)
        crowd = before | (oddness <= limit * (size + 1) // (size - 1))
    scores = {int(i): int(oddness[i]) * ONE // 256 for i in np.flatnonzero(~crowd)}
    return scores, _Crowd.of(likeness, before)


def _least_odd(oddness: Integers, count: int) -> Members:
    """Returns a mask of the `count` clients with the lowest oddness."""
    return np.isin(np.arange(len(oddness)), np.argsort(oddness, kind="stable")[:count])


def _rough_oddness(values: Integers, trusted: int) -> Integers:
    """Measures each value's distance from the median, in 256ths of the distance that `trusted` of
    the values are within."""
    gaps = np.abs(values - _median(values.tolist()))
    return np.asarray(256 * gaps // (sorted(gaps.tolist())[trusted - 1] + LEAST_DEVIATION))


def _oddness(likeness: _Likeness, sizes: Integers, members: Members) -> Integers:
    """Scores each client as an outlier, in 256ths of a deviation: how far its norm is from the
    crowd's, plus how far its agreement is below the crowd's."""
    crowd = _Crowd.of(likeness, members)
    usual_size, size_deviation = _moments(sizes[members])
    skew = max(likeness.typical_shared + 2 * FULL - crowd.usual, 0)
    least = max(LEAST_DEVIATION, skew * skew >> BITS)
    by_size = np.abs(sizes - usual_size) * (2**32 // max(size_deviation, least))
    by_agreement = (crowd.usual - crowd.agreement) * (2**32 // max(crowd.deviation, least))
    return np.asarray(by_size + by_agreement >> 24)


def _agreement(likeness: _Likeness, crowd: Members) -> Integers:
    """Returns each client's mean cosine with the rest of the crowd, plus 2 to keep it positive."""
    others = int(crowd.sum()) - crowd.astype(np.int64)
    return np.asarray((likeness.cosines @ crowd + 2 * FULL * others) // others)


def _moments(values: Integers) -> tuple[int, int]:
    """Returns the mean and the standard deviation, rounded down."""
    count, total = len(values), int(values.sum())
    return total // count, isqrt(count * int(values @ values) - total**2) // count


def _discount(likeness: _Likeness, crowd: _Crowd, scores: dict[int, int], trusted: int) -> Integers:
    """Returns the starting weights, which are lower for private noise, for near-copies and for
    disagreement with the crowd. It also flags the plainest copies, by adding them to `scores`."""
    enough = likeness.typical_shared * 6 // 10
    if crowd.skew < EVEN_SKEW:
        enough = min(enough, likeness.low_shared)
    deviation = max(crowd.deviation, (crowd.skew**2 >> BITS) // 3) + 1
    usual = sorted(likeness.echoes.tolist())[trusted - 1]
    weights = []
    pairs = zip(likeness.shared.tolist(), likeness.echoes.tolist(), strict=True)
    for i, (shared, echoes) in enumerate(pairs):
        room = len(likeness.echoes) - len(scores) > trusted
        if room and i not in scores and echoes >= CLONE_RATIO * usual:
            scores[i] = echoes * ONE // usual
        weight = FULL * min(shared, enough) * min(echoes, usual) ** 2 // (enough * echoes**2)
        below = max(crowd.usual - int(crowd.agreement[i]), deviation)
        weight = weight * deviation**2 // below**2
        weights.append(0 if i in scores else max(weight, 1))
    return np.array(weights)


def _peel(likeness: _Likeness, weights: Integers, least_total: int) -> list[int]:
    """Lowers the weights along the direction of most variance, in up to `PASSES` passes, or until
    they total no more than `least_total`. Returns a blend of the weights that each pass began with,
    in which those of little variance count most."""
    blend = np.zeros(len(weights), object)
    for _ in range(PASSES):
        total = int(weights.sum())
        # Power iteration, starting from the client with the most weighted energy.
        pivot = np.zeros_like(weights)
        pivot[np.argmax(likeness.energy * weights)] = FULL
        along = _project(likeness, pivot, weights)
        for _ in range(2):
            before = along * ((FULL << 24) // (1 + int(np.abs(along).max()))) >> 24
            along = _project(likeness, before * weights >> BITS, weights)

        wide = along.astype(object)
        strength = (wide * wide @ weights << 4 * BITS) // (1 + int(before**2 @ weights) * total**2)
        blend += weights.astype(object) * (2**128 // ((strength + 1) ** 2 * total))
        # A minority lies on the side with the longer tail, so cut that side harder.
        cuts = np.where((along > 0) == (wide**3 @ weights > 0), 4, 1) * along**2
        deepest = int(cuts[weights > 0].max()) + 1
        weights = weights * np.maximum(deepest - cuts, 0) // deepest
        if weights.sum() <= least_total:
            break
    return list(blend)


def _project(likeness: _Likeness, mix: Integers, weights: Integers) -> Integers:
    """Returns each client's inner product with a mix of clients, less the weighted mean of those
    products."""
    lifted = likeness.cosines @ mix + FULL * mix + 2**39 >> BITS
    return np.asarray(lifted - int(lifted @ weights) // int(weights.sum()))


def _median(values: list[int]) -> int:
    return sorted(values)[len(values) // 2]
