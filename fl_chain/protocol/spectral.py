"""The integer twin of `Spectral.sol`, step for step. docs/filter.md says why it works.

Values have 14 fractional bits. Every division is of non-negative numbers, or an arithmetic shift,
so both languages round alike.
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
# In 256ths of a deviation: within the first a client rejoins the crowd; beyond the last it is
# flagged.
LIMITS = (896, 1152)
# No deviation counts as less than this: 0.004 in a cosine, 0.8% in a norm.
LEAST_DEVIATION = FULL >> 8
CLONE_RATIO = 3
EVEN_SKEW = FULL // 4

Members = NDArray[np.bool_]


def spectral(cohort: Cohort) -> Verdict:
    count, hostile, trusted = len(cohort.norms), cohort.hostile, cohort.trusted
    likeness = _Likeness.of(cohort)
    scores, crowd = _screen(likeness, list(cohort.norms), trusted)
    weights = _discount(likeness, crowd, scores, trusted)
    blend = _peel(likeness, weights, max(2 * (count - 2 * hostile), 2 * hostile + 5) * FULL // 2)
    step = _median([norm for i, norm in enumerate(cohort.norms) if i not in scores])
    return Verdict(blend, step, scores)


@dataclass(frozen=True)
class _Likeness:
    """The twin of `Likeness.sol`."""

    cosines: Integers
    shared: Integers
    typical_shared: int
    low_shared: int
    echoes: Integers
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
    """Each client's agreement with the crowd, and the crowd's own mean and deviation in that."""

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
    """The clients that stand clear of the crowd, in norm or in agreement with it, and their
    distance from it in deviations."""
    median = _median(norms)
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
    return np.isin(np.arange(len(oddness)), np.argsort(oddness, kind="stable")[:count])


def _rough_oddness(values: Integers, trusted: int) -> Integers:
    gaps = np.abs(values - _median(values.tolist()))
    return np.asarray(256 * gaps // (sorted(gaps.tolist())[trusted - 1] + LEAST_DEVIATION))


def _oddness(likeness: _Likeness, sizes: Integers, members: Members) -> Integers:
    """How far a client's norm is from the crowd's, plus how far its agreement is below."""
    crowd = _Crowd.of(likeness, members)
    usual_size, size_deviation = _moments(sizes[members])
    skew = max(likeness.typical_shared + 2 * FULL - crowd.usual, 0)
    least = max(LEAST_DEVIATION, skew * skew >> BITS)
    by_size = np.abs(sizes - usual_size) * (2**32 // max(size_deviation, least))
    by_agreement = (crowd.usual - crowd.agreement) * (2**32 // max(crowd.deviation, least))
    return np.asarray(by_size + by_agreement >> 24)


def _agreement(likeness: _Likeness, crowd: Members) -> Integers:
    """2 plus each client's mean cosine with the rest of the crowd."""
    others = int(crowd.sum()) - crowd.astype(np.int64)
    return np.asarray((likeness.cosines @ crowd + 2 * FULL * others) // others)


def _moments(values: Integers) -> tuple[int, int]:
    count, total = len(values), int(values.sum())
    return total // count, isqrt(count * int(values @ values) - total**2) // count


def _discount(likeness: _Likeness, crowd: _Crowd, scores: dict[int, int], trusted: int) -> Integers:
    """Starting weights: less for private noise, for copies and for disagreement. Adds plain copies
    to `scores`."""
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
    """Lowers the weights along the direction of most variance, again and again, and blends the
    stages by how little variance each left."""
    blend = np.zeros(len(weights), object)
    for _ in range(PASSES):
        total = int(weights.sum())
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
    """Each client's inner product with a mix of clients, less the weighted mean of those."""
    lifted = likeness.cosines @ mix + FULL * mix + 2**39 >> BITS
    return np.asarray(lifted - int(lifted @ weights) // int(weights.sum()))


def _median(values: list[int]) -> int:
    return sorted(values)[len(values) // 2]
