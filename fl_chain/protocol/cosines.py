"""The cosines between a cohort's directions, in fixed point; the twin of `Cosines.sol`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_chain.protocol.encoding import UNIT
from fl_chain.protocol.measurements import Measurements
from fl_chain.sharing.field import Integers

BITS = 14
FULL = 1 << BITS
_ITERATIONS = 3


@dataclass(frozen=True)
class Cosines:
    """`matrix` has each pair's cosine, and `nearness` each client's greatest with
    another, plus 2."""

    matrix: Integers
    nearness: Integers

    @classmethod
    def of(cls, measurements: Measurements) -> "Cosines":
        matrix = FULL - measurements.squared_distances.astype(np.int64) // (2 * UNIT**2 >> BITS)
        others = ~np.eye(len(matrix), dtype=np.bool_)
        return cls(matrix, (matrix + 2 * FULL).max(axis=1, where=others, initial=0))

    def __len__(self) -> int:
        return len(self.matrix)

    def times(self, mix: Sequence[int]) -> list[int]:
        """Each direction's inner product with a mix of them all."""
        products: list[int] = (self.matrix @ mix).tolist()
        return products

    def top_axis(self, positive: Sequence[int]) -> tuple[list[int], int]:
        """Finds the axis along which the directions, with these weights, vary most. Returns each
        one's place along it, at some scale, and that variance.

        It is power iteration, from a trusted client that is most like some other.
        """
        weights, total = np.array(positive), sum(positive)

        def centred(products: Integers) -> Integers:
            places = products >> BITS
            return places - int(places @ weights) // total

        along = centred(FULL * self.matrix[np.argmax(self.nearness * weights)])
        for _ in range(_ITERATIONS):
            before, largest = along, int(np.abs(along).max()) + 1
            mix = before * weights * ((1 << 32) // largest) >> 32
            along = centred(self.matrix @ mix)
        gain = max(int(mix @ along), 0) * largest * FULL
        return along.tolist(), gain // (max(int(mix @ before), 1) * total)
