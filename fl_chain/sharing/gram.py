"""Computes the inner products of many vectors modulo p, exactly, with floating-point arithmetic.

Each word is cut into three limbs of 21 bits. By Karatsuba's trick, six Gram matrices give all nine
products of limbs: one for each limb, and one for each sum of two. The matrices are so narrow that
BLAS is slower than the kernels here.
"""

from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray

from fl_chain.sharing.field import CHUNK, Words, aligned_zeros, combine, kernel, multiply_add

_LIMB_BITS = 21
_LIMB = 2**_LIMB_BITS - 1
_SHIFTS = (0, _LIMB_BITS, 2 * _LIMB_BITS)
_PAIRS = tuple(combinations_with_replacement(_SHIFTS, 2))
# Columns in one pass: 2^9 products of 44 bits fit float64's 53, in whatever order they are added.
_BLOCK = 512
# Rows in one tile, whose sixteen sums stay in registers.
_TILE = 4

Plane = NDArray[np.float64]
Four = tuple[float, float, float, float]


@kernel
def _extract_limbs(rows: Words, start: int, first: int, second: int, plane: Plane) -> None:
    """Fills `plane` from the block of columns at `start`: with each word's limb at bit `first`,
    plus its limb at bit `second` if that is a different one."""
    other = _LIMB if second != first else 0
    for row in range(len(rows)):
        words, limbs = rows[row, start : start + plane.shape[1]], plane[row]
        for i in range(words.size):
            word = np.int64(words[i])
            limbs[i] = np.int32(((word >> first) & _LIMB) + ((word >> second) & other))


@kernel
def _add_scaled(sums: Four, a: float, b: Four) -> Four:
    return sums[0] + a * b[0], sums[1] + a * b[1], sums[2] + a * b[2], sums[3] + a * b[3]


@kernel
def _add_tile(left: Plane, right: Plane, width: int, tile: Words) -> None:
    """Adds to `tile` the inner products of four rows of `left` with four rows of `right`."""
    s0 = s1 = s2 = s3 = (0.0, 0.0, 0.0, 0.0)
    for k in range(width):
        b = right[0, k], right[1, k], right[2, k], right[3, k]
        s0, s1 = _add_scaled(s0, left[0, k], b), _add_scaled(s1, left[1, k], b)
        s2, s3 = _add_scaled(s2, left[2, k], b), _add_scaled(s3, left[3, k], b)
    for i, sums in enumerate((s0, s1, s2, s3)):
        for j, total in enumerate(sums):
            tile[i, j] += np.uint64(np.int64(total))


@kernel
def _add_products(rows: Words, plane: Plane, products: Words) -> None:
    """Adds the six Gram matrices of `rows` to `products`, on and below the diagonal only. `plane`
    is scratch space."""
    for start in range(0, rows.shape[1], _BLOCK):
        width = min(_BLOCK, rows.shape[1] - start)
        for pair, (first, second) in enumerate(_PAIRS):
            _extract_limbs(rows, start, first, second, plane)
            for i in range(0, len(plane), _TILE):
                for j in range(0, i + 1, _TILE):
                    _add_tile(plane[i:], plane[j:], width, products[pair, i:, j:])


def _factor(first: int, second: int) -> int:
    """Returns the coefficient of one of the six Gram matrices in the result. A single limb's has a
    correction, because the matrix of a sum of two limbs includes each limb's own."""
    if first != second:
        return 1 << first + second
    return (1 << 2 * first) - sum(1 << first + shift for shift in _SHIFTS if shift != first)


class Gram:
    """Accumulates all inner products of `count` vectors that arrive a chunk at a time."""

    def __init__(self, count: int) -> None:
        self._count, height = count, count + -count % _TILE
        self._plane = aligned_zeros(height * _BLOCK).view(np.float64).reshape(height, _BLOCK)
        self._products = np.zeros((len(_PAIRS), height, height), np.uint64)

    def add(self, rows: Words) -> None:
        """Adds the next columns of all the vectors. It takes at most a chunk, so that the sums, of
        2^13 products of 44 bits, stay below p."""
        if rows.shape[0] != self._count or rows.shape[1] > CHUNK:
            raise ValueError(f"expected {self._count} rows of at most {CHUNK}, not {rows.shape}")
        products = np.zeros_like(self._products)
        _add_products(np.ascontiguousarray(rows), self._plane, products)
        multiply_add(self._products.reshape(-1), 1, products.reshape(-1))

    def matrix(self) -> Words:
        """Returns the symmetric matrix of inner products, modulo p, of the columns so far."""
        tables = [table[: self._count, : self._count].flatten() for table in self._products]
        lower = combine([_factor(*pair) for pair in _PAIRS], tables).reshape(self._count, -1)
        return np.tril(lower) + np.tril(lower, -1).T
