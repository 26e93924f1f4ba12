"""The proof that a vector's squared norm does not wrap around p, after PINE (Rothblum, Omri, Chen
and Talwar, 2024). docs/protocol.md argues its soundness.

The client shares the bits of 100 random projections of x. Edges check, on shares, that these are
bits and that they spell the projections, which are therefore small. A long vector is proved as four
interleaved lanes under the same randomness: four times the bits, for a third of the work.
"""

import numpy as np
from numpy.typing import NDArray

from fl_chain.sharing.field import (
    P,
    Words,
    aligned_zeros,
    chunks,
    combine,
    fold,
    kernel,
    product,
    reduce,
)
from fl_chain.sharing.lanes import LANES, fold_and_add
from fl_chain.sharing.prg import Stream

PROJECTIONS = 100
WINDOW = 2**26
BITS = 27
VALIDITY_VALUES = 2
# From this length on, the bits of four lanes add at most 4% to an upload.
LONG = 2**18

# Projection j is (sum over subset j + 1) − (sum over subset 0), for random subsets of the
# coordinates: a coordinate needs one random bit for each subset.
_BYTES = PROJECTIONS // 8 + 1
_ONE, _MINUS_ONE = np.uint64(1), np.uint64(P - 1)


def _lanes(dimension: int) -> int:
    return LANES if dimension >= LONG else 1


def proof_words(dimension: int) -> int:
    return _lanes(dimension) * PROJECTIONS * BITS


@kernel
def _tally(buckets: Words, words: Words, choices: NDArray[np.uint8]) -> None:
    """One random byte places a coordinate in eight subsets, so one addition serves all eight."""
    for i in range(len(choices)):
        word = words[i]
        for table in range(_BYTES):
            bucket = 256 * table + choices[i, table]
            buckets[bucket] = fold(buckets[bucket]) + word


@kernel
def _tally_lanes(buckets: Words, words: Words, choices: NDArray[np.uint8]) -> None:
    for i in range(len(choices)):
        for table in range(_BYTES):
            fold_and_add(buckets, LANES * (256 * table + choices[i, table]), words, LANES * i)


@kernel
def _subset_sums(buckets: Words) -> Words:
    sums = np.zeros(8 * _BYTES, np.uint64)
    for table in range(_BYTES):
        merged = buckets[table].copy()
        for bit in range(7, -1, -1):
            # The upper half has this bit set. Merging it into the lower half drops the bit.
            half = 1 << bit
            for low in range(half):
                sums[8 * table + bit] = reduce(sums[8 * table + bit] + merged[half + low])
                merged[low] = fold(merged[low] + merged[half + low])
    return sums


class Projector:
    """Projects a vector, or a share of one, that arrives a chunk at a time."""

    def __init__(self, challenge: Stream, dimension: int) -> None:
        self._challenge, self._lanes = challenge, _lanes(dimension)
        self._buckets = aligned_zeros(_BYTES * 256 * self._lanes)

    def add(self, words: Words) -> None:
        """Only the last piece may end between lanes."""
        if spare := -words.size % self._lanes:
            words = np.concatenate([words, np.zeros(spare, np.uint64)])
        tally = _tally if self._lanes == 1 else _tally_lanes
        for span in chunks(words.size):
            choices = self._challenge.read(_BYTES * (span.stop - span.start) // self._lanes)
            tally(self._buckets, np.ascontiguousarray(words[span]), choices.reshape(-1, _BYTES))

    def shifted(self) -> Words:
        """Each projection plus W, lane after lane: in [0, 2^27) for an honest vector."""
        by_lane = self._buckets.reshape(_BYTES, 256, self._lanes).transpose(2, 0, 1).copy()
        sums = np.stack([_subset_sums(buckets) for buckets in by_lane])
        offsets = (WINDOW + P - sums[:, 0]).repeat(PROJECTIONS) % P
        return combine([1, 1], [sums[:, 1 : PROJECTIONS + 1].flatten(), offsets])


def prove(secret: Words, challenge: Stream) -> Words:
    """The bits of each shifted projection, lowest first."""
    projector = Projector(challenge, secret.size)
    projector.add(secret)
    bits = projector.shifted()[:, None] >> np.arange(BITS, dtype=np.uint64)
    return (bits & _ONE).ravel()


@kernel
def _faults(shifted: Words, bits: Words) -> Words:
    """All zero exactly when the bits are bits and spell the shifted projections."""
    faults = np.empty(bits.size + shifted.size, np.uint64)
    for j in range(shifted.size):
        spelled = np.uint64(0)
        for i in range((j + 1) * BITS - 1, j * BITS - 1, -1):
            faults[i] = reduce(product(bits[i], reduce(bits[i] + _MINUS_ONE)))
            spelled = reduce(spelled + spelled + bits[i])
        faults[bits.size + j] = reduce(shifted[j] + product(_MINUS_ONE, spelled))
    return faults


@kernel
def _dot(words: Words, coefficients: Words) -> np.uint64:
    total = np.uint64(0)
    for i in range(words.size):
        total = reduce(total + product(words[i], coefficients[i]))
    return total


def validity(shifted: Words, bits: Words, coefficients: Stream) -> Words:
    """From shares of degree t, shares of degree 2t of values that are 0 for a right proof, and
    otherwise all 0 with probability 2^−122."""
    if bits.size != shifted.size * BITS:
        raise ValueError(f"this proof has {shifted.size * BITS} words, not {bits.size}")
    faults = _faults(shifted, bits)
    values = [_dot(faults, coefficients.words(faults.size)) for _ in range(VALIDITY_VALUES)]
    return np.array(values, np.uint64)
