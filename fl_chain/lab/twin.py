"""Runs a contract's rule without shares or a chain, on the same integers, to the same model."""

from contextlib import suppress

import numpy as np

from fl_chain.errors import RoundFailed, UnusableUpdate
from fl_chain.lab.defence import Aggregate, Context
from fl_chain.protocol.encoding import Floats, encode
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.parameters import ClientId, Seat
from fl_chain.protocol.rules import Rule
from fl_chain.protocol.weighing import Terms, weigh
from fl_chain.sharing.field import embed
from fl_chain.sharing.proof import VALIDITY_VALUES


def aggregate(rule: Rule, updates: Floats, context: Context) -> Aggregate:
    """Weighs and sums the rows of `updates` exactly as a private round under `rule` would."""
    directions, norms = np.empty_like(updates), dict[Seat, int]()
    for seat, update in enumerate(updates):
        with suppress(UnusableUpdate):
            encoded = encode(update)
            directions[len(norms)] = encoded.direction
            norms[Seat(seat)] = encoded.norm
    cohort, directions = list(norms), directions[: len(norms)]
    if len(cohort) < rule.min_clients(context.hostile):
        raise RoundFailed("too few clients took part")

    ids = list(map(ClientId, range(len(updates))))
    terms = Terms(context.hostile, ids, context.sizes_of(len(updates)))
    memory = Memory(b"", dict(zip(ids, context.notes.clients, strict=False)), context.notes.common)
    last = context.course.direction
    # float64 is exact here: no sum of products of two directions reaches 2^47.
    headings = directions @ last if last is not None and last.size == updates.shape[1] else None
    measurements = measure(directions @ directions.T, headings, context.course.momentum)
    weighing = weigh(rule, terms, norms, cohort, measurements, memory)
    if (weights := weighing.weights) is None:
        raise RoundFailed(weighing.failure)
    total = np.array([weights.integers[seat] for seat in cohort], np.float64) @ directions
    return Aggregate(
        total * weights.scale,
        sorted(weighing.flags),
        np.array(weights.fractions),
        weighing.filtering,
        list(weights.capped),
        weighing.memory.notes_on(ids),
    )


def measure(gram: Floats, headings: Floats | None = None, momentum: int = 0) -> Measurements:
    """The measurements of directions with these inner products, whose proofs all hold."""
    products = gram.astype(np.int64)
    squares = products.diagonal()
    distances = (squares[:, None] + squares - 2 * products).clip(min=0)
    validity = np.zeros((len(gram), VALIDITY_VALUES), np.uint64)
    course = np.append(np.zeros(len(gram)) if headings is None else headings, momentum)
    return Measurements(
        squares.astype(np.uint64),
        validity,
        distances.astype(np.uint64),
        embed(course.astype(np.int64)),
    )
