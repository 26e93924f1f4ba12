"""Plays one round in plaintext under the real rule, and makes the view that it gives attackers.

The honest updates stay in here. They are encoded and measured once, so that many probes can be
played against them cheaply.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from fl_chain.errors import UnusableUpdate
from fl_chain.lab.probes.views import PublicView, SealedView, Vector
from fl_chain.lab.twin import measure
from fl_chain.protocol.encoding import ONE, UNIT, Encoded, Floats, encode
from fl_chain.protocol.parameters import ClientId, Seat
from fl_chain.protocol.rules import Rule
from fl_chain.protocol.weighing import Terms, weigh


class ProbedRound:
    """A round whose honest updates are in, and whose attackers have yet to send theirs. Its rows
    are the honest clients' and then the attackers'; the rule gets them in order of id."""

    def __init__(
        self, rule: Rule, hostile: int, honest: Mapping[ClientId, Floats], attackers: list[ClientId]
    ) -> None:
        self._rule, self._hostile, self._attackers = rule, hostile, attackers
        self.honest: dict[ClientId, Encoded] = {}
        for client, update in honest.items():
            with suppress(UnusableUpdate):
                self.honest[client] = encode(update)
        self._clients = [*self.honest, *attackers]

    def play(self, uploads: Sequence[Encoded]) -> PublicView:
        """Plays the round exactly, with an upload for each attacker."""
        sent = [*self.honest.values(), *uploads]
        directions = np.array([upload.direction for upload in sent], np.float64)
        # float64 is exact here, as no sum of products reaches 2^53.
        gram = directions @ directions.T
        return self._view(gram, [upload.norm for upload in sent], directions, np.eye(len(sent)))

    def replay(
        self, carriers: Vector, probes: Iterable[Vector], norm: float
    ) -> Iterator[PublicView]:
        """Plays the round once for each probe. Each attacker sends its row of `carriers` plus the
        probe, at the length `norm`. This is in single precision: cosines are right to about six
        digits, of which `spectral` reads four."""
        honest, count = self.honest.values(), len(self._clients)
        norms = [upload.norm for upload in honest] + [int(norm * ONE)] * len(carriers)
        basis = np.empty((count + 1, carriers.shape[1]), np.float32)
        basis[:count] = [*(upload.direction / UNIT for upload in honest), *carriers]
        mixes = np.eye(count, count + 1)
        mixes[len(honest) :, count] = 1
        products = np.zeros((count + 1, count + 1))
        products[:count, :count] = basis[:count] @ basis[:count].T
        for probe in probes:
            basis[count] = probe
            products[count] = products[:, count] = basis @ probe
            scaled = mixes * UNIT / np.sqrt((mixes @ products * mixes).sum(1, keepdims=True))
            gram = scaled @ products @ scaled.T
            yield self._view(np.rint((gram + gram.T) / 2), norms, basis, scaled)

    def _view(self, gram: Floats, norms: list[int], basis: Vector, mixes: Floats) -> PublicView:
        """Runs the rule on the directions `mixes @ basis`, whose inner products are `gram`."""
        rows = np.argsort(self._clients)
        cohort, seats = sorted(self._clients), list(map(Seat, range(len(rows))))
        measurements = measure(gram[np.ix_(rows, rows)])
        declared = {seat: norms[row] for seat, row in zip(seats, rows, strict=True)}
        terms = Terms(self._hostile, cohort, [1] * len(seats))
        weighing = weigh(self._rule, terms, declared, seats, measurements)
        fractions, change, step = dict.fromkeys(cohort, 0.0), None, 0.0
        if weights := weighing.weights:
            fractions, step = dict(zip(cohort, weights.fractions, strict=True)), weights.step / ONE
            change = (weights.integers @ mixes[rows]).astype(basis.dtype) @ basis * weights.scale
        sealed = SealedView(
            cohort,
            flagged=sorted(cohort[seat] for seat in weighing.flags),
            rejected=[cohort[seat] for seat in weighing.rejected],
            filtering=weighing.filtering,
            change=change,
            weight_fractions=np.array([fractions[client] for client in self._attackers]),
            step=step,
        )
        scores = {cohort[seat]: score for seat, score in weighing.flags.items()}
        by_client = dict(zip(self._clients, norms, strict=True))
        return PublicView(sealed, measurements, by_client, scores, fractions)
