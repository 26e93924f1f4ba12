"""A contract's rule without shares or a chain: the same integers, so the same model."""

import numpy as np

from fl_chain.errors import RoundFailed, UnusableUpdate
from fl_chain.lab.defence import Aggregate, Context
from fl_chain.protocol.encoding import Floats, encode
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.rules import Rule, crowd_floor, filtering, scale
from fl_chain.protocol.verdict import Cohort


def aggregate(rule: Rule, updates: Floats, context: Context) -> Aggregate:
    hostile, directions = context.hostile, np.empty_like(updates)
    present: list[int] = []
    norms = []
    for client, update in enumerate(updates):
        try:
            encoded = encode(update)
        except UnusableUpdate:
            continue
        directions[len(present)] = encoded.direction
        present.append(client)
        norms.append(encoded.norm)
    count = len(present)
    if count < rule.min_clients(hostile):
        raise RoundFailed("too few clients took part")

    # float64 is exact here: no sum of products of two directions reaches 2^47.
    directions = directions[:count]
    gram = (directions @ directions.T).astype(np.int64)
    squares = gram.diagonal()
    distances = (squares[:, None] + squares - 2 * gram).astype(np.uint64)
    measured = Measurements(squares.astype(np.uint64), np.zeros((count, 2), np.uint64), distances)
    verdict = rule.twin(Cohort(hostile, norms, [1] * count, measured))
    floored = crowd_floor(verdict.weights, hostile)
    if floored is None:
        raise RoundFailed("too few clients have weight to hide one another")

    weights = floored[0]
    shares = np.zeros(len(updates))
    shares[present] = np.array(weights) / sum(weights)
    update = np.array(weights, np.float64) @ directions * scale(verdict.step, weights)
    flagged = sorted(present[position] for position in verdict.flags)
    return Aggregate(update, flagged, shares, filtering(count, hostile))
