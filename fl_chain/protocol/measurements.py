"""What edges measure and the contract reconstructs; the twin of `Measurements.sol`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.protocol.encoding import BOUND, MIN_SQUARED_NORM, ONE, UNIT, Floats
from fl_chain.protocol.parameters import PUBLIC, VERSION_1, Kind
from fl_chain.sharing.field import Words, combine, lift
from fl_chain.sharing.proof import VALIDITY_VALUES


def unpack_words(packed: bytes) -> Words:
    """The field elements in a contract's bytes, which are big-endian."""
    return np.frombuffer(packed, ">u8").astype(np.uint64)


def pack_words(words: Words) -> bytes:
    return words.astype(">u8").tobytes()


def packed_size(count: int, kind: Kind = PUBLIC) -> int:
    """The bytes that the measurements of `count` clients take."""
    return 4 * count * (count + 5) + 8 * (count + 1) * kind.has_course


def _used(count: int) -> NDArray[np.bool_]:
    """The cells of a table [norm, validity values, distances] that the packed rows hold."""
    return np.tri(count, 1 + VALIDITY_VALUES + count, VALIDITY_VALUES, dtype=np.bool_)


@dataclass(frozen=True)
class Measurements:
    """A cohort's measurements, or one edge's shares of them. Arrays go by position.

    `course` has each client's heading, and then one word on the momentum. Contracts of version 1
    take none, and there it is empty.
    """

    squared_norms: Words
    validity: Words
    squared_distances: Words
    course: Words = field(default_factory=lambda: np.zeros(0, np.uint64))

    @property
    def headings(self) -> list[int]:
        """Each direction's inner product with that of the model's last step; 0 if there is none."""
        found: list[int] = lift(self.course[:-1]).tolist()
        return found or [0] * len(self.squared_norms)

    @property
    def momentum(self) -> tuple[int, int]:
        """`most` and `slope`, as `IRemembering.sol` has them."""
        slope, most = divmod(int(self.course[-1]) % 2**40 if self.course.size else 0, 2**16)
        return most, slope

    def pack(self) -> bytes:
        """Encodes them as the contract takes them: the rows, and then the course."""
        return self.pack_rows() + pack_words(self.course)

    def pack_rows(self) -> bytes:
        """Encodes them as a rule takes them: for each client its squared norm, its validity values
        and its squared distances to the clients before it."""
        table = np.column_stack([self.squared_norms, self.validity, self.squared_distances])
        return pack_words(table[_used(len(table))])

    @classmethod
    def unpack(cls, packed: bytes) -> "Measurements":
        """Decodes the bytes of `SharesPosted`, or of a round's `DistancesReconstructed`, joined."""
        count = (isqrt(25 + len(packed)) - 5) // 2
        if len(packed) != packed_size(count, VERSION_1):  # no length fits both kinds
            count = (isqrt(41 + len(packed)) - 7) // 2
        if count < 0 or len(packed) not in (packed_size(count), packed_size(count, VERSION_1)):
            raise InputError(f"{len(packed)} bytes are not the measurements of any cohort")
        used = _used(count)
        table = np.zeros(used.shape, np.uint64)
        table[used], course = np.split(unpack_words(packed), [used.sum()])
        norms, validity, lower = np.split(table, [1, 1 + VALIDITY_VALUES], axis=1)
        return cls(norms[:, 0], validity, lower + lower.T, course)

    @classmethod
    def of_halves(cls, rows: Words) -> "Measurements":
        """Builds a term for every entry from a row of words for each client.

        In row i, column i is for its own norm, and the last columns for its validity values and any
        heading. The distance between i and j gets the sum of row i's column j and row j's column i.
        """
        pairs, validity, headings = np.split(rows, [len(rows), len(rows) + VALIDITY_VALUES], axis=1)
        course = np.append(headings, np.zeros(headings.shape[1], np.uint64))
        return cls(pairs.diagonal(), validity, weighted_sum((1, pairs), (1, pairs.T)), course)

    def plus(self, other: "Measurements", factor: int = 1) -> "Measurements":
        """These values plus `factor` times the others, modulo p."""
        distances = weighted_sum((1, self.squared_distances), (factor, other.squared_distances))
        np.fill_diagonal(distances, 0)
        return Measurements(
            weighted_sum((1, self.squared_norms), (factor, other.squared_norms)),
            weighted_sum((1, self.validity), (factor, other.validity)),
            distances,
            weighted_sum((1, self.course), (factor, other.course[: self.course.size])),
        )

    def accepted(self) -> list[int]:
        """The positions of the clients whose proof holds and whose direction has unit length."""
        sound = (self.squared_norms >= MIN_SQUARED_NORM) & (self.squared_norms <= BOUND**2)
        return [int(i) for i in np.flatnonzero(sound & ~self.validity.any(axis=1))]

    def keep(self, positions: Sequence[int]) -> "Measurements":
        """The measurements of only the clients at these positions."""
        rows = np.array(positions, np.intp)
        distances = self.squared_distances[np.ix_(rows, rows)]
        course = self.course[np.append(rows, -1)] if self.course.size else self.course
        return Measurements(self.squared_norms[rows], self.validity[rows], distances, course)

    def scaled(self, norms: Sequence[int]) -> list[list[int]]:
        """The exact squared distances between the updates, not just their directions: |a·x − b·y|²
        for each pair of accepted directions x, y with norms a, b."""
        a = np.array(norms, object)
        weighted = a * self.squared_norms.astype(object)
        exact = np.outer(a, a) * self.squared_distances.astype(object)
        exact += np.subtract.outer(a, a) * np.subtract.outer(weighted, weighted)
        return [list(row) for row in exact]

    def distances(self, norms: Sequence[int]) -> Floats:
        """The Euclidean distances between the updates, in their own units."""
        return np.sqrt(np.array(self.scaled(norms), np.float64)) / float(UNIT * ONE)


def weighted_sum(*terms: tuple[int, Words]) -> Words:
    """Σ factor · table modulo p, for tables of one shape."""
    total = combine([factor for factor, _ in terms], [table.flatten() for _, table in terms])
    return total.reshape(terms[0][1].shape)
