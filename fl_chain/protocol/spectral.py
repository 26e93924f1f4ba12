"""The default rule, `spectral`: the twin of `Spectral.sol`, step for step. docs/filter.md says why
it works.

Cosines and fractions have 14 fractional bits, so `FULL` stands for 1. Every division is of
non-negative numbers, or an arithmetic shift, so both languages round alike.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isqrt

import numpy as np

from fl_chain.protocol.cosines import BITS, FULL, Cosines
from fl_chain.protocol.crowd_floor import crowd_floor
from fl_chain.protocol.encoding import ONE, UNIT
from fl_chain.protocol.spectral_notes import CLEAN, HEALING, LIFT, Common, Note
from fl_chain.protocol.verdict import Cohort, Notes, Verdict

_HEADING_SCALE = (FULL << 46) // UNIT**2
# What a round can add to a client's strikes, the most that go unflagged, and the most it can have.
_ODD_ROUND, _ALLOWED_STRIKES, _MOST_STRIKES = 5, 9, 20
# A bloc lies this many times as far out along an axis as the crowd does.
_BLOC_DISTANCE = 5
# So many clients' worth of variance along one axis is let be. One unusual site has less.
_FREE_VARIANCE = 3 * FULL // 2


@dataclass
class _Client:
    """One client in this round. Above a `score` of 1 it is flagged, and `kept` is the fraction of
    its weight that the round leaves it. Evidence counts by its `steadiness`: less for few rows."""

    note: Note
    norm: int
    size: int
    heading: int
    steadiness: int
    score: int
    kept: int = FULL


def spectral(cohort: Cohort) -> Verdict:
    """Flags the flagrant, lowers the weights of those who keep pulling away from the others, and
    averages the rest by size. No size or norm counts for more than the (f + 1)th largest."""
    hostile, common = cohort.hostile, Common.unpack(cohort.notes.common)
    longest, largest = (sorted(values)[-hostile - 1] for values in (cohort.norms, cohort.sizes))
    peak = max(common.peak, longest)
    # A newcomer to a trained model has a long update, but not as long as all had at first.
    too_long = 3 * min(max(peak // 6, longest), 4 * longest)
    words = cohort.notes.clients or [0] * len(cohort.norms)
    clients = [
        _Client(
            Note.unpack(word, common.clock),
            norm,
            min(size, largest),
            heading * _HEADING_SCALE >> 46,
            steadiness=min(4 * FULL * size // largest, FULL),
            score=ONE * norm * min(size, largest) // (size * too_long),
        )
        for word, norm, size, heading in zip(
            words, cohort.norms, cohort.sizes, cohort.measurements.headings, strict=True
        )
    ]
    cosines = Cosines.of(cohort.measurements)
    _weigh_dissent(clients, cosines, hostile, _trim(clients, cosines, hostile))
    _count_strikes(clients)

    suspects = sorted(range(len(clients)), key=lambda i: clients[i].score)[cohort.trusted :]
    flags = {i: clients[i].score for i in sorted(suspects) if clients[i].score > ONE}
    typical, weights, total = max(_median([client.kept for client in clients]), 1), [], 0
    for i, client in enumerate(clients):
        note, share = client.note, min(client.kept * FULL // typical, FULL) if hostile else FULL
        lost = note.standing * (FULL - share) // (5 * FULL)
        note.standing = min(note.standing - lost + HEALING, CLEAN)
        # With no last round to average with, this one counts in full.
        weight = note.standing**3 * (FULL if note.is_fresh else share + 1) * client.size
        weights.append(0 if i in flags else weight * min(client.norm, longest))
        total += 0 if i in flags else weight
    step = sum(weights) // total

    length = _note_pulls(clients, cosines, cohort, weights, step, common.length)
    after = Common(common.next_clock, peak, length)
    notes = Notes(after.pack(), [client.note.pack(after.clock) for client in clients])
    return Verdict(weights, step, flags, notes)


def _trim(clients: list[_Client], cosines: Cosines, hostile: int) -> list[int]:
    """Looks along the axes of most variance. It scores any bloc, and sets what each client keeps:
    the farther out it lies among the trusted, and the more they vary, the less. Returns the weights
    with which each counts when the others are judged."""
    bloc, with_bloc = _far_out(clients, cosines, hostile)
    along, variance = cosines.top_axis(trust := _trust(clients, bloc))
    if with_bloc > variance + FULL // 1024:
        for i, score in bloc.items():
            clients[i].score = max(clients[i].score, score)
    elif with_bloc:  # the others vary as much without it, so it is one group among several
        along, variance = cosines.top_axis(trust := _trust(clients, {}))
    depth = max(variance - _FREE_VARIANCE * FULL // sum(trust), 0)
    depth = (depth << 32 + BITS) // ((variance + 1) * (max(map(abs, along)) + 1))
    for client, place in zip(clients, along, strict=True):
        client.kept -= depth * abs(place) >> 32
    return [max(own * client.kept >> BITS, 1) for own, client in zip(trust, clients, strict=True)]


def _far_out(clients: list[_Client], cosines: Cosines, hostile: int) -> tuple[dict[int, int], int]:
    """Scores those who lie far out along the axis on which all vary most, and over half as far as
    the farthest. Also gives that variance; or nothing, unless they are at least three and f / 2."""
    along, variance = cosines.top_axis([FULL] * len(clients))
    middle = _median(along)
    gaps = [abs(place - middle) * c.steadiness for place, c in zip(along, clients, strict=True)]
    limit = max(_BLOC_DISTANCE * (_crowd(gaps, hostile)[0] + FULL), max(gaps) // 2)
    bloc = {i: ONE * gap // limit for i, gap in enumerate(gaps) if gap > limit}
    return (bloc, variance) if len(bloc) >= max(3, hostile // 2) and variance else ({}, 0)


def _trust(clients: list[_Client], bloc: Mapping[int, int]) -> list[int]:
    """The cube of each standing, but next to nothing for the flagged and for a `bloc`."""
    return [
        1
        if i in bloc or client.score > ONE or client.note.strikes > _ALLOWED_STRIKES
        else client.note.standing**3 >> 24 - BITS
        for i, client in enumerate(clients)
    ]


def _weigh_dissent(
    clients: list[_Client], cosines: Cosines, hostile: int, weights: list[int]
) -> None:
    """Raises the scores of those who oppose the others now, and lowers what is kept by those who
    have agreed less than the others for a while."""
    count, total = len(clients), sum(weights)
    # 2 less the mean cosine with the others.
    dissent = [
        (FULL * (2 * total - own) - product) // (total - own)
        for own, product in zip(weights, cosines.times(weights), strict=True)
    ]
    usual, deviation = _crowd(dissent, hostile)
    consensus = max(2 * FULL - usual, 0)
    limit, lags = 3 * deviation + max(5 * consensus // 6, FULL // count), []
    for client, own in zip(clients, dissent, strict=True):
        client.score = max(client.score, ONE * max(own - usual, 0) // limit)
        note, lag = client.note, LIFT + own - usual
        lags.append((4 * note.lag + lag) // 5 if note.is_fresh else lag)
        note.lag = (4 * note.lag + min(max(lag, LIFT - FULL // 4), LIFT + FULL // 4)) // 5

    usual, deviation = _crowd(lags, hostile)
    limit = (2 * deviation + consensus // 2 + FULL // (3 * count)) ** 4
    runner_up = sorted(lags)[-2]  # so that one unusual site loses nothing
    for client, lag in zip(clients, lags, strict=True):
        client.kept = client.kept * limit // (limit + max(min(lag, runner_up) - usual, 0) ** 4)


def _count_strikes(clients: list[_Client]) -> None:
    """Gives strikes for a flagrant round and for a loss that curves the wrong way. Takes some off
    for the right way, and one in any case. Raises the scores of those who have too many."""
    curvatures = {}
    for i, client in enumerate(clients):
        if client.note.is_fresh:
            before = min(abs(pull := client.note.pull) * FULL // client.norm, LIFT // 2)
            curvatures[i] = LIFT + (before if pull > 0 else -before) - client.heading
    usual = _median(list(curvatures.values())) if curvatures else LIFT
    unit = FULL * (abs(usual - LIFT) + FULL // 100)
    for i, client in enumerate(clients):
        wrong = min(usual, LIFT) - curvatures.get(i, min(usual, LIFT))
        earned = min(12 * abs(wrong) * client.steadiness // unit, _ODD_ROUND)
        earned = earned if wrong > 0 else -earned  # so that noise alone keeps nobody out
        earned, note = _ODD_ROUND if client.score > ONE else earned, client.note
        note.strikes = min(max(note.strikes + earned - 1, 0), _MOST_STRIKES)
        client.score = max(client.score, ONE * note.strikes // _ALLOWED_STRIKES)


def _note_pulls(
    clients: list[_Client],
    cosines: Cosines,
    cohort: Cohort,
    proportions: list[int],
    step: int,
    last_length: int,
) -> int:
    """Works out the step that the edges will take, under the crowd floor and with momentum. Notes
    how hard each update pulls along it, and returns its length."""
    floored = crowd_floor(proportions, cohort.hostile)
    assert floored, "f + 3 clients are never flagged"
    weights, (most, slope) = floored[0], cohort.measurements.momentum
    products = cosines.times(weights)
    size = isqrt(max(int(np.dot(weights, products)), 0) * FULL) + 1
    aggregate = step * size // (FULL * sum(weights))
    onward = max(int(np.dot(weights, [client.heading for client in clients])), 0) * FULL // size
    carried = min(most * last_length >> BITS, slope * aggregate * onward >> 2 * BITS)
    length = isqrt(aggregate**2 + (2 * aggregate * carried * onward >> BITS) + carried**2) + 1
    of_product, of_heading = (aggregate << 32 + BITS) // (size * length), (carried << 32) // length
    for client, product in zip(clients, products, strict=True):
        cosine = product * of_product + client.heading * of_heading >> 32
        client.note.pull = client.norm * min(max(cosine, -FULL), FULL) >> BITS
    return length


def _crowd(values: list[int], hostile: int) -> tuple[int, int]:
    """The mean and the standard deviation of all but the f largest values."""
    crowd = sorted(values)[: len(values) - hostile]
    count, total = len(crowd), sum(crowd)
    return total // count, isqrt(count * sum(value * value for value in crowd) - total**2) // count


def _median(values: list[int]) -> int:
    return sorted(values)[len(values) // 2]
