"""Exact inner products mod p, on floating-point BLAS."""

import numpy as np
from numpy.typing import NDArray

from fl_chain.sharing.field import CHUNK, P, Words, embed, kernel, multiply_add

_LIMBS = 3
_LIMB_BITS = 21
_HALF = 2 ** (_LIMB_BITS - 1)
# Columns in one BLAS call, so that the limbs are still in the cache when it reads them.
_BLOCK = 1024


@kernel
def _split(rows: Words, start: int, limbs: NDArray[np.float64]) -> None:
    """Cuts each word into signed limbs of at most 2^20 in size, lowest first."""
    count = rows.shape[0]
    for row in range(count):
        words = rows[row, start : start + limbs.shape[1]]
        low, middle, high = limbs[row], limbs[count + row], limbs[2 * count + row]
        for i in range(words.size):
            offset = np.int64(words[i]) + _HALF + (_HALF << _LIMB_BITS)
            low[i] = np.int32(offset & (2 * _HALF - 1)) - np.int32(_HALF)
            middle[i] = np.int32((offset >> _LIMB_BITS) & (2 * _HALF - 1)) - np.int32(_HALF)
            high[i] = np.int32(offset >> 2 * _LIMB_BITS)


class Gram:
    """The inner products of `count` vectors that arrive a chunk at a time."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._limbs = np.empty(_LIMBS * count * _BLOCK)
        self._products = np.zeros((_LIMBS * count) ** 2, np.uint64)

    def add(self, rows: Words) -> None:
        """Takes the next columns: 2^13 products of two limbs still fit float64's 53 bits."""
        width, height = rows.shape[1], _LIMBS * self._count
        if rows.shape[0] != self._count or width > CHUNK:
            raise ValueError(f"expected {self._count} rows of at most {CHUNK}, not {rows.shape}")
        products = np.zeros((height, height))
        for start in range(0, width, _BLOCK):
            limbs = self._limbs[: height * min(_BLOCK, width - start)].reshape(height, -1)
            _split(rows, start, limbs)
            products += limbs @ limbs.T
        multiply_add(self._products, 1, embed(products.ravel().astype(np.int64)))

    def matrix(self) -> Words:
        count = self._count
        by_limb = self._products.reshape(_LIMBS, count, _LIMBS, count)
        total = np.zeros(count * count, np.uint64)
        for a, b in np.ndindex(_LIMBS, _LIMBS):
            multiply_add(total, pow(2, _LIMB_BITS * (a + b), P), by_limb[a, :, b].ravel())
        return total.reshape(count, count)
