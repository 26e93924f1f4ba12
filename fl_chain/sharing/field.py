"""Arithmetic on vectors over the field of p = 2^61 − 1. A *word* is one element, in a uint64."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

P = 2**61 - 1
# Long vectors are processed this many words at a time, so that the work stays in the L2 cache.
CHUNK = 8192

Words = NDArray[np.uint64]
Integers = NDArray[np.int64]

# numba turns a mix of uint64 and plain integers into floats, so kernels use these.
_P, _LOW_30, _LOW_31 = np.uint64(P), np.uint64(2**30 - 1), np.uint64(2**31 - 1)
_30, _31, _61 = np.uint64(30), np.uint64(31), np.uint64(61)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compiles a function with numba on first use, and caches the machine code on disk.

    Any floats in the function must hold exact integers, as the compiler reorders and fuses sums.
    """
    compiler = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
    return cast(_Function, compiler(function))


@kernel
def fold(word: np.uint64) -> np.uint64:
    """Partly reduces a word modulo p, using 2^61 ≡ 1. The result is at most p + 7."""
    return (word & _P) + (word >> _61)


@kernel
def reduce(word: np.uint64) -> np.uint64:
    """Reduces a word modulo p fully, to below p."""
    folded = fold(word)
    return min(folded, folded - _P)  # below p, the difference wraps to something huge


@kernel
def _times_2_to_31(word: np.uint64) -> np.uint64:
    return (word >> _30) + ((word & _LOW_30) << _31)


@kernel
def product(a: np.uint64, b: np.uint64) -> np.uint64:
    """Multiplies two words of 61 bits modulo p, but reduces the result only to below 2^64 − 2^62.
    It uses only 32-bit multiplications, which vectorise."""
    shifted = _times_2_to_31(a) & _P
    b_low, b_high = b & _LOW_31, (b & _P) >> _31
    low = (a & _LOW_31) * b_low + (shifted & _LOW_31) * b_high
    high = ((a & _P) >> _31) * b_low + (shifted >> _31) * b_high
    return low + _times_2_to_31(high)


@kernel
def _multiply_add(total: Words, factor: int, words: Words) -> None:
    for i in range(total.size):
        total[i] = reduce(total[i] + product(np.uint64(factor), words[i]))


def multiply_add(total: Words, factor: int, words: Words) -> None:
    """Adds factor·words to `total`, in place. Only the low 61 bits of each word count."""
    if total.shape != words.shape:  # kernels do not check bounds
        raise ValueError(f"cannot add {words.shape} words to {total.shape}")
    _multiply_add(total, factor % P, words)


@kernel
def add_rows(total: Words, first: Words, factors: Words, rows: NDArray[np.uint64]) -> None:
    """Adds factors[0]·first + Σ factors[1 + k]·rows[k] to `total`, in place. Checks no bounds.

    It is one kernel because a long vector takes thousands of calls, and Python's overhead for each
    separate term would cost as much as the arithmetic.
    """
    if factors[0] == 1:
        for i in range(total.size):
            total[i] += first[i]
    else:
        _multiply_add(total, factors[0], first)
    for k in range(factors.size - 1):
        factor, row = factors[1 + k], rows[k]
        if factor == 1:
            for i in range(total.size):
                total[i] = fold(total[i]) + (row[i] & _P)
        else:
            for i in range(total.size):
                total[i] = fold(total[i]) + product(factor, row[i])
    for i in range(total.size):
        total[i] = reduce(total[i])


def combine(factors: Sequence[int], vectors: Sequence[Words]) -> Words:
    """Returns the linear combination Σ factors[i]·vectors[i], modulo p."""
    total = np.zeros(vectors[0].size, np.uint64)
    for factor, vector in zip(factors, vectors, strict=True):
        multiply_add(total, factor, vector)
    return total


def dot(a: Words, b: Words) -> int:
    """Returns the inner product modulo p. Only the low 61 bits of each word count."""
    if a.shape != b.shape:
        raise ValueError(f"cannot multiply {a.shape} words by {b.shape}")
    return int(_dot(a, b))


@kernel
def _dot(a: Words, b: Words) -> np.uint64:
    total = np.uint64(0)
    for i in range(a.size):
        total = reduce(total + product(a[i], b[i]))
    return total


def embed(integers: NDArray[np.signedinteger[Any]]) -> Words:
    """Maps integers in (−p, p) to field elements."""
    return _embed(integers.astype(np.int64, copy=False).ravel()).reshape(integers.shape)


@kernel
def _embed(integers: Integers) -> Words:
    words = np.empty(integers.size, np.uint64)
    for i in range(integers.size):
        words[i] = integers[i] + ((integers[i] >> 63) & P)
    return words


def lift(words: Words) -> Integers:
    """Maps field elements to the congruent integers nearest zero, which undoes `embed`."""
    signed = words.astype(np.int64)
    signed -= (signed > P // 2) * P
    return signed


def aligned_zeros(count: int) -> Words:
    """Allocates zero words that start on a cache line, so that no vector instruction straddles
    two."""
    words = np.zeros(count + 8, np.uint64)
    start = -words.ctypes.data % 64 // 8
    return words[start : start + count]


def chunks(length: int) -> Iterator[slice]:
    """Yields the slices that cut a vector into chunks of at most `CHUNK` words."""
    return (slice(start, min(start + CHUNK, length)) for start in range(0, length, CHUNK))
