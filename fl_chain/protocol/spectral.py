"""The default rule, `spectral`: the twin of `Spectral.sol`, step for step. docs/filter.md says why
it works.

Cosines and fractions have 14 fractional bits, so `FULL` stands for 1. Every division is of
non-negative numbers, or an arithmetic shift, so both languages round alike.
"""

from collections.abc import Sequence
from math import isqrt

import numpy as np

from fl_chain.protocol.cosines import BITS, FULL, Cosines
from fl_chain.protocol.crowd_floor import crowd_floor
from fl_chain.protocol.encoding import ONE, UNIT
from fl_chain.protocol.spectral_notes import CLEAN, HEALING, LIFT, Common, Note
from fl_chain.protocol.verdict import Cohort, Notes, Verdict

# What a round can add to a client's strikes, the most that go unflagged, and the most it can have.
_ODD_ROUND, _ALLOWED_STRIKES, _MOST_STRIKES = 5, 9, 20
# A bloc lies this many times as far out along an axis as the crowd does.
_BLOC_DISTANCE = 8
# So many clients' worth of variance along one axis is let be. One unusual site has less.
_FREE_VARIANCE = 3 * FULL // 2


def spectral(cohort: Cohort) -> Verdict:
    """Flags the flagrant, lowers the weights of those who keep pulling away from the others, and
    averages the rest by size. No size or norm counts for more than the (f + 1)th largest."""
    count, hostile = len(cohort.norms), cohort.hostile
    common = Common.unpack(cohort.notes.common)
    notes = [Note.unpack(word, common.clock) for word in cohort.notes.clients or [0] * count]
    cosines = Cosines.of(cohort.measurements)
    scale = (FULL << 46) // UNIT**2
    headings = [heading * scale >> 46 for heading in cohort.measurements.headings]
    longest, largest = (sorted(values)[-hostile - 1] for values in (cohort.norms, cohort.sizes))
    sizes = [min(size, largest) for size in cohort.sizes]
    peak = max(common.peak, longest)

    # A newcomer to a trained model has a long update, but not as long as all had at first.
    too_long = 3 * min(max(peak // 6, longest), 4 * longest)
    scores = [
        max(ONE * norm * counted // (size * too_long), bloc)
        for norm, size, counted, bloc in zip(
            cohort.norms, cohort.sizes, sizes, _bloc_scores(cosines, hostile), strict=True
        )
    ]
    trust = [
        1 if score > ONE or note.strikes > _ALLOWED_STRIKES else note.standing**3 >> 24 - BITS
        for score, note in zip(scores, notes, strict=True)
    ]
    kept = _trim(cosines, trust)
    _weigh_dissent(cosines, hostile, trust, kept, scores, notes)
    _count_strikes(cohort.norms, headings, scores, notes)
    flags = _flags(scores, cohort.trusted)

    typical, weights, total = max(_median(kept), 1), [], 0
    for i, note in enumerate(notes):
        share = min(kept[i] * FULL // typical, FULL) if hostile else FULL
        lost = note.standing * (FULL - share) // (5 * FULL)
        note.standing = min(note.standing - lost + HEALING, CLEAN)
        # With no last round to average with, this one counts in full.
        weight = note.standing**3 * (FULL if note.is_fresh else share + 1) * sizes[i]
        weights.append(0 if i in flags else weight * min(cohort.norms[i], longest))
        total += 0 if i in flags else weight
    step = sum(weights) // total

    length = _note_pulls(cohort, cosines, headings, weights, step, common.length, notes)
    after = Common(common.next_clock, peak, length)
    return Verdict(weights, step, flags, Notes(after.pack(), [n.pack(after.clock) for n in notes]))


def _bloc_scores(cosines: Cosines, hostile: int) -> list[int]:
    """Scores above 1 those who lie far out along the axis of most variance, if they are at least
    three and the others vary less without them."""
    count = len(cosines)
    along, variance = cosines.top_axis([FULL] * count)
    middle = _median(along)
    gaps = [abs(place - middle) for place in along]
    limit = _BLOC_DISTANCE * (_crowd(gaps, hostile)[0] + 1)
    if sum(gap > limit for gap in gaps) >= 3:
        _, remaining = cosines.top_axis([1 if gap > limit else FULL for gap in gaps])
        if variance > remaining + FULL // 1024:
            return [ONE * gap // limit if gap > limit else 0 for gap in gaps]
    return [0] * count


def _trim(cosines: Cosines, trust: list[int]) -> list[int]:
    """Returns the fraction of its weight that each client keeps, after a cut along the axis on
    which the trusted vary most. The farther out it lies, and the more variance there is, the deeper
    the cut."""
    along, variance = cosines.top_axis(trust)
    depth = max(variance - _FREE_VARIANCE * FULL // sum(trust), 0)
    depth = (depth << 32 + BITS) // ((variance + 1) * (max(map(abs, along)) + 1))
    return [FULL - (depth * abs(place) >> 32) for place in along]


def _weigh_dissent(
    cosines: Cosines,
    hostile: int,
    trust: list[int],
    kept: list[int],
    scores: list[int],
    notes: list[Note],
) -> None:
    """Raises the `scores` of those who oppose the others now, and lowers what is `kept` by those
    who have agreed less than the others for a while."""
    count = len(notes)
    weights = [max(own * left >> BITS, 1) for own, left in zip(trust, kept, strict=True)]
    total, products = sum(weights), cosines.times(weights)
    # 2 less the mean cosine with the others.
    dissent = [
        (2 * FULL * (total - own) + FULL * own - product) // (total - own)
        for own, product in zip(weights, products, strict=True)
    ]
    usual, deviation = _crowd(dissent, hostile)
    consensus = max(2 * FULL - usual, 0)
    limit, lags = 3 * deviation + 2 * consensus // 3 + FULL // count, []
    for i, note in enumerate(notes):
        scores[i] = max(scores[i], ONE * max(dissent[i] - usual, 0) // limit)
        lag = LIFT + dissent[i] - usual
        lags.append((4 * note.lag + lag) // 5 if note.is_fresh else lag)
        note.lag = (4 * note.lag + min(max(lag, LIFT - FULL // 4), LIFT + FULL // 4)) // 5

    usual, deviation = _crowd(lags, hostile)
    tolerance = (2 * deviation + consensus // 2 + FULL // (3 * count)) ** 4
    runner_up = sorted(lags)[-2]  # so that one unusual site loses nothing
    for i, lag in enumerate(lags):
        kept[i] = kept[i] * tolerance // (tolerance + max(min(lag, runner_up) - usual, 0) ** 4)


def _count_strikes(
    norms: Sequence[int], headings: list[int], scores: list[int], notes: list[Note]
) -> None:
    """Gives strikes for a flagrant round and for a loss that curves the wrong way, takes one off,
    and raises the `scores` of those who have too many."""
    curvatures = {}
    for i, note in enumerate(notes):
        if note.is_fresh:
            before = min(abs(note.pull) * FULL // norms[i], LIFT // 2)
            curvatures[i] = LIFT + (before if note.pull > 0 else -before) - headings[i]
    usual = _median(list(curvatures.values())) if curvatures else LIFT
    for i, note in enumerate(notes):
        wrong = max(min(usual, LIFT) - curvatures.get(i, LIFT), 0)
        earned = min(12 * wrong // (abs(usual - LIFT) + FULL // 100), _ODD_ROUND)
        earned = _ODD_ROUND if scores[i] > ONE else earned
        note.strikes = min(max(note.strikes + earned - 1, 0), _MOST_STRIKES)
        scores[i] = max(scores[i], ONE * note.strikes // _ALLOWED_STRIKES)


def _flags(scores: list[int], trusted: int) -> dict[int, int]:
    """The scores above 1, by position, but for the `trusted` lowest."""
    suspects = sorted(range(len(scores)), key=scores.__getitem__)[trusted:]
    return {i: scores[i] for i in sorted(suspects) if scores[i] > ONE}


def _note_pulls(
    cohort: Cohort,
    cosines: Cosines,
    headings: list[int],
    weights: list[int],
    step: int,
    last_length: int,
    notes: list[Note],
) -> int:
    """Works out the step that the edges will take, under the crowd floor and with momentum. Notes
    how hard each update pulls along it, and returns its length."""
    floored = crowd_floor(weights, cohort.hostile)
    assert floored, "f + 3 clients are never flagged"
    integers, (most, slope) = floored[0], cohort.measurements.momentum
    products = cosines.times(integers)
    size = isqrt(max(int(np.dot(integers, products)), 0) * FULL) + 1
    aggregate = step * size // (FULL * sum(integers))
    onward = max(int(np.dot(integers, headings)), 0) * FULL // size
    carried = min(most * last_length >> BITS, slope * aggregate * onward >> 2 * BITS)
    length = isqrt(aggregate**2 + (2 * aggregate * carried * onward >> BITS) + carried**2) + 1
    of_product = (aggregate << 32 + BITS) // (size * length)
    of_heading = (carried << 32) // length
    for note, norm, product, heading in zip(notes, cohort.norms, products, headings, strict=True):
        cosine = min(max(product * of_product + heading * of_heading >> 32, -FULL), FULL)
        note.pull = norm * cosine >> BITS
    return length


def _crowd(values: list[int], hostile: int) -> tuple[int, int]:
    """The mean and the standard deviation of all but the f largest values."""
    crowd = sorted(values)[: len(values) - hostile]
    count, total = len(crowd), sum(crowd)
    return total // count, isqrt(count * sum(value * value for value in crowd) - total**2) // count


def _median(values: list[int]) -> int:
    return sorted(values)[len(values) // 2]
