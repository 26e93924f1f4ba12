"""The proof that a vector's squared norm does not wrap around p, after PINE (Rothblum, Omri, Chen
and Talwar, 2024). docs/protocol.md argues its soundness.

The client shares the bits of 100 random projections of x. Edges check, on shares, that these are
bits and that they spell the projections, which are therefore small.
"""

import numpy as np
from numpy.typing import NDArray

from fl_chain.sharing.field import (
    P,
    Words,
    chunks,
    combine,
    fold,
    kernel,
    product,
    reduce,
)
from fl_chain.sharing.prg import Stream

PROJECTIONS = 100
WINDOW = 2**27
BITS = 28
PROOF_WORDS = PROJECTIONS * BITS
VALIDITY_VALUES = 2

# Projection j is (sum over subset j + 1) − (sum over subset 0), for random subsets of the
# coordinates: a coordinate needs one random bit for each subset.
_BYTES = PROJECTIONS // 8 + 1
_ONE, _MINUS_ONE = np.uint64(1), np.uint64(P - 1)


@kernel
def _tally(buckets: Words, words: Words, choices: NDArray[np.uint8]) -> None:
    """One random byte places a coordinate in eight subsets, so one addition serves all eight."""
    for i in range(words.size):
        word = words[i]
        for table in range(_BYTES):
            bucket = choices[i, table]
            buckets[table, bucket] = fold(buckets[table, bucket]) + word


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
    """Projects a vector, or a share of one, that arrives a piece at a time."""

    def __init__(self, challenge: Stream) -> None:
        self._challenge = challenge
        self._buckets = np.zeros((_BYTES, 256), np.uint64)

    def add(self, words: Words) -> None:
        for span in chunks(words.size):
            choices = self._challenge.read(_BYTES * (span.stop - span.start))
            _tally(self._buckets, words[span], choices.reshape(-1, _BYTES))

    def shifted(self) -> Words:
        """Each projection plus W: in [0, 2^28) for an honest vector."""
        sums = _subset_sums(self._buckets)
        offset = np.full(PROJECTIONS, (WINDOW - int(sums[0])) % P, np.uint64)
        return combine([1, 1], [sums[1 : PROJECTIONS + 1], offset])


def prove(secret: Words, challenge: Stream) -> Words:
    """The bits of each shifted projection, lowest first."""
    projector = Projector(challenge)
    projector.add(secret)
    bits = projector.shifted()[:, None] >> np.arange(BITS, dtype=np.uint64)
    return (bits & _ONE).ravel()


@kernel
def _faults(shifted: Words, bits: Words) -> Words:
    """All zero exactly when the bits are bits and spell the shifted projections."""
    faults = np.empty(PROOF_WORDS + PROJECTIONS, np.uint64)
    for j in range(PROJECTIONS):
        spelled = np.uint64(0)
        for i in range((j + 1) * BITS - 1, j * BITS - 1, -1):
            faults[i] = reduce(product(bits[i], reduce(bits[i] + _MINUS_ONE)))
            spelled = reduce(spelled + spelled + bits[i])
        faults[PROOF_WORDS + j] = reduce(shifted[j] + product(_MINUS_ONE, spelled))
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
    if bits.size != PROOF_WORDS:
        raise ValueError(f"a proof has {PROOF_WORDS} words, not {bits.size}")
    faults = _faults(shifted, bits)
    values = [_dot(faults, coefficients.words(faults.size)) for _ in range(VALIDITY_VALUES)]
    return np.array(values, np.uint64)
