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
    dot,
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
    """Returns the length of the proof, in words, for a vector of `dimension` coordinates."""
    return _lanes(dimension) * PROJECTIONS * BITS


@kernel
def _add_to_buckets(buckets: Words, words: Words, choices: NDArray[np.uint8]) -> None:
    """Adds each word to one of 256 buckets in every table, chosen by a random byte. The byte's bits
    say which of eight subsets hold the coordinate, so one addition serves all eight."""
    for i in range(len(choices)):
        word = words[i]
        for table in range(_BYTES):
            bucket = 256 * table + choices[i, table]
            buckets[bucket] = fold(buckets[bucket]) + word


@kernel
def _add_to_lane_buckets(buckets: Words, words: Words, choices: NDArray[np.uint8]) -> None:
    """Does the same for four interleaved lanes at once, which use the same random bytes."""
    for i in range(len(choices)):
        for table in range(_BYTES):
            fold_and_add(buckets, LANES * (256 * table + choices[i, table]), words, LANES * i)


@kernel
def _subset_sums(buckets: Words) -> Words:
    """Turns one lane's buckets into the sum over each subset."""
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
    """Computes the proof's random projections of a vector, or of a share of one, that arrives a
    chunk at a time. `challenge` chooses the random subsets."""

    def __init__(self, challenge: Stream, dimension: int) -> None:
        self._challenge, self._lanes = challenge, _lanes(dimension)
        self._buckets = aligned_zeros(_BYTES * 256 * self._lanes)

    def add(self, words: Words) -> None:
        """Adds the vector's next words. In every call but the last, their count must be a multiple
        of the number of lanes."""
        if padding := -words.size % self._lanes:
            words = np.concatenate([words, np.zeros(padding, np.uint64)])
        accumulate = _add_to_buckets if self._lanes == 1 else _add_to_lane_buckets
        for span in chunks(words.size):
            choices = self._challenge.read(_BYTES * (span.stop - span.start) // self._lanes)
            accumulate(
                self._buckets, np.ascontiguousarray(words[span]), choices.reshape(-1, _BYTES)
            )

    def shifted(self) -> Words:
        """Returns each projection plus `WINDOW`, lane after lane. For an honest vector, these
        values lie in [0, 2^27)."""
        by_lane = self._buckets.reshape(_BYTES, 256, self._lanes).transpose(2, 0, 1).copy()
        sums = np.stack([_subset_sums(buckets) for buckets in by_lane])
        offsets = (WINDOW + P - sums[:, 0]).repeat(PROJECTIONS) % P
        return combine([1, 1], [sums[:, 1 : PROJECTIONS + 1].flatten(), offsets])


def prove(secret: Words, challenge: Stream) -> Words:
    """Makes the proof for `secret`: the bits of each shifted projection, lowest first."""
    projector = Projector(challenge, secret.size)
    projector.add(secret)
    bits = projector.shifted()[:, None] >> np.arange(BITS, dtype=np.uint64)
    return (bits & _ONE).ravel()


@kernel
def _residuals(shifted: Words, bits: Words) -> Words:
    """Returns values that are all zero exactly when every word of `bits` is 0 or 1, and together
    they are the binary digits of the shifted projections."""
    residuals = np.empty(bits.size + shifted.size, np.uint64)
    for j in range(shifted.size):
        from_bits = np.uint64(0)
        for i in range((j + 1) * BITS - 1, j * BITS - 1, -1):
            residuals[i] = reduce(product(bits[i], reduce(bits[i] + _MINUS_ONE)))
            from_bits = reduce(from_bits + from_bits + bits[i])
        residuals[bits.size + j] = reduce(shifted[j] + product(_MINUS_ONE, from_bits))
    return residuals


def validity(shifted: Words, bits: Words, coefficients: Stream) -> Words:
    """Computes an edge's shares of a proof's validity values, which have degree 2t, from its shares
    of the projections and the bits, which have degree t.

    The values are all 0 for a right proof. For a wrong one, that has probability 2^−122.
    """
    if bits.size != shifted.size * BITS:
        raise ValueError(f"this proof has {shifted.size * BITS} words, not {bits.size}")
    residuals = _residuals(shifted, bits)
    values = [dot(residuals, coefficients.words(residuals.size)) for _ in range(VALIDITY_VALUES)]
    return np.array(values, np.uint64)
