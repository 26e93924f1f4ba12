"""Shamir sharing from seeds (Cramer, Damgård and Ishai, 2005).

A dealer holds a seed for every coalition T of t edges, and publishes y = x + Σ PRG(seed_T).
Edge k holds the seeds of the coalitions that leave it out, which give it a share of x at the
point k + 1. Each coalition lacks exactly its own seed.
"""

import threading
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import combinations
from math import prod

import numpy as np

from fl_chain.sharing.blobs import Blob, words_at
from fl_chain.sharing.field import CHUNK, P, Words, add_rows, chunks, combine, multiply_add
from fl_chain.sharing.prg import SPARE_WORDS, Stream

Coalition = tuple[int, ...]


@cache
def coalitions(edges: int, colluding: int) -> tuple[Coalition, ...]:
    """Lists every set of `colluding` edges among `edges`, in lexicographic order."""
    return tuple(combinations(range(edges), colluding))


@cache
def _vanishing(coalition: Coalition, edge: int) -> int:
    """Evaluates g_T at an edge's point. g_T is the polynomial of degree t that is 1 at 0, and 0 at
    the points of the coalition T."""
    denominator = prod(member + 1 for member in coalition)
    return prod(member - edge for member in coalition) * pow(denominator, -1, P) % P


class _Rows(threading.local):
    """Scratch space for one chunk of each of several streams. All the shares that a thread derives
    reuse it, so it stays in the processor's cache."""

    def __init__(self) -> None:
        self.words = np.empty((_STREAMS_AT_ONCE, CHUNK + 8 * SPARE_WORDS), np.uint64)
        self.bytes = [row.data.cast("B") for row in self.words]


_STREAMS_AT_ONCE = 5
_rows = _Rows()


def _add_streams(total: Words, first: Words, weight: int, terms: list[tuple[int, Stream]]) -> None:
    """Adds weight·(first + Σ factor·stream) to `total`, which is at most a chunk long."""
    if not first.size == total.size <= CHUNK:
        raise ValueError(f"cannot add {first.size} words to {total.size} at once")
    for start in range(0, len(terms), _STREAMS_AT_ONCE):
        factors = [0 if start else weight]
        for row, (factor, stream) in zip(_rows.bytes, terms[start:], strict=False):
            stream.fill(row, total.size)
            factors.append(weight * factor % P)
        add_rows(total, first, np.array(factors, np.uint64), _rows.words)


def mask(secret: Words, streams: Iterable[Stream]) -> Words:
    """Hides a secret x as y = x + Σ PRG(seed_T), given the stream of each coalition's seed."""
    masked, terms = np.zeros(secret.size, np.uint64), [(1, stream) for stream in streams]
    for span in chunks(secret.size):
        _add_streams(masked[span], secret[span], 1, terms)
    return masked


class Share:
    """Derives one edge's share of a secret from the masked vector, front to back, a chunk at a
    time. `streams` expand the seeds of the coalitions that leave the edge out."""

    def __init__(self, masked: Blob, edge: int, streams: Mapping[Coalition, Stream]) -> None:
        self._masked, self._done = masked, 0
        self._terms = [(-_vanishing(coalition, edge), s) for coalition, s in streams.items()]

    def add_next(self, total: Words, weight: int = 1) -> None:
        """Adds `weight` times the share's next `total.size` words, at most a chunk, to `total`."""
        start, self._done = self._done, self._done + total.size
        _add_streams(total, words_at(self._masked, slice(start, self._done)), weight, self._terms)


def zero_shares(count: int, edge: int, streams: Mapping[Coalition, Stream]) -> Words:
    """Derives one edge's shares of `count` zeros, each on its own polynomial of degree 2t.

    Coalition T's seed adds g_T(z)·(r₁·z + … + r_t·z^t). So to T, which lacks that seed, any
    polynomial that is 0 at 0 and on T is as likely as any other.
    """
    total = np.zeros(count, np.uint64)
    for coalition, stream in streams.items():
        for power in range(1, len(coalition) + 1):
            factor = _vanishing(coalition, edge) * (edge + 1) ** power
            multiply_add(total, factor, stream.words(count))
    return total


def interpolate(shares: Mapping[int, Words], edge: int | None = None) -> Words:
    """Reconstructs the secrets from `shares`, which are keyed by edge, by Lagrange interpolation.
    Given an `edge`, it returns the shares that this edge must hold instead."""
    point = 0 if edge is None else edge + 1
    factors = []
    for holder in shares:
        others = [other for other in shares if other != holder]
        numerator = prod(point - other - 1 for other in others)
        factors.append(numerator * pow(prod(holder - other for other in others), -1, P))
    return combine(factors, list(shares.values()))


def lies_on(shares: Mapping[int, Words], basis: Iterable[int], edge: int) -> bool:
    """Tells whether `edge`'s shares lie on the polynomials through those of the edges in
    `basis`."""
    return np.array_equal(interpolate({k: shares[k] for k in basis}, edge), shares[edge])


def find_agreement(shares: Mapping[int, Words], degree: int, liars: int) -> tuple[int, ...] | None:
    """Finds degree + 1 + liars edges whose shares lie on the same polynomials, or returns None if
    there are not yet so many.

    The first degree + 1 of them interpolate the right secrets, whatever `liars` edges sent.
    """
    needed = degree + 1 + liars
    # Any needed + liars shares hold enough honest ones, which bounds the search.
    for edges in combinations(list(shares)[: needed + liars], needed):
        if all(lies_on(shares, edges[: degree + 1], edge) for edge in edges[degree + 1 :]):
            return edges
    return None
