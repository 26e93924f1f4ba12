"""Reads the honest updates of a small model from the distances, exactly.

A client need not pass its proof for its distances to be shown. So each attacker sends 1 in one
coordinate and 2²⁵ in another, and its inner product with a direction spells out both of those
coordinates. If the attackers' rejection aborts the round, they read on when it is repeated.
"""

import numpy as np

from fl_chain.lab.probes.views import PublicView
from fl_chain.protocol.encoding import BOUND, ONE, Encoded, Floats
from fl_chain.protocol.parameters import ClientId

_SHIFT = 4 * BOUND


class Unmixer:
    """Reads two more coordinates for each attacker in every round that it is shown. `directions`
    has what it has read of each site's direction, and NaN elsewhere."""

    def __init__(self, attackers: list[ClientId], sites: list[ClientId], dimension: int) -> None:
        self._attackers, self._dimension, self._read = attackers, dimension, 0
        self.directions: dict[ClientId, Floats] = {s: np.full(dimension, np.nan) for s in sites}

    @property
    def is_done(self) -> bool:
        return self._read >= self._dimension

    def uploads(self) -> list[Encoded]:
        uploads = []
        for low, high in self._pairs():
            direction = np.zeros(self._dimension, np.int64)
            direction[low], direction[high] = 1, _SHIFT
            uploads.append(Encoded(ONE, direction))
        return uploads

    def observe(self, view: PublicView) -> None:
        for attacker, (low, high) in zip(self._attackers, self._pairs(), strict=True):
            for site, product in view.inner_products(attacker).items():
                if site in self.directions:
                    above, below = divmod(product + _SHIFT // 2, _SHIFT)
                    self.directions[site][[low, high]] = below - _SHIFT // 2, above
        self._read += 2 * len(self._attackers)

    def _pairs(self) -> list[list[int]]:
        coordinates = self._read + np.arange(2 * len(self._attackers))
        return list((coordinates % self._dimension).reshape(-1, 2).tolist())
