"""Plays one round in plaintext under the real rule, and makes the view that it gives attackers.

The honest updates stay in here. They are encoded and measured once, so that many probes can be
played against them cheaply.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from fl_chain.errors import UnusableUpdate
from fl_chain.lab.probes.views import PublicView, SealedView, Vector
from fl_chain.lab.twin import measure
from fl_chain.protocol.encoding import ONE, UNIT, Encoded, Floats, encode
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.parameters import ClientId, Seat
from fl_chain.protocol.rules import Rule
from fl_chain.protocol.server_step import Course
from fl_chain.protocol.weighing import Terms, weigh


@dataclass
class Referee:
    """What judges all of a federation's rounds: the rule, f, each client's size by id, and what
    the rule remembers of the rounds that have committed."""

    rule: Rule
    hostile: int
    sizes: Sequence[int]
    memory: Memory = field(default_factory=Memory)


class ProbedRound:
    """A round whose honest updates are in, and whose attackers have yet to send theirs. Its rows
    are the honest clients' and then the attackers'; the rule gets them in order of id."""

    def __init__(
        self,
        referee: Referee,
        course: Course,
        honest: Mapping[ClientId, Floats],
        attackers: list[ClientId],
    ) -> None:
        self._referee, self._course, self._attackers = referee, course, attackers
        # Replays may follow the play, and must not see what it leaves.
        self._memory = referee.memory
        self.honest: dict[ClientId, Encoded] = {}
        for client, update in honest.items():
            with suppress(UnusableUpdate):
                self.honest[client] = encode(update)
        self._clients = [*self.honest, *attackers]
        cohort = sorted(self._clients)
        self._terms = Terms(referee.hostile, cohort, [referee.sizes[client] for client in cohort])
        self._seats = list(map(Seat, range(len(cohort))))
        self._by_size = self._weights_by_size()

    def play(self, uploads: Sequence[Encoded]) -> PublicView:
        """Plays the round exactly, with an upload for each attacker. If it commits, the rule
        remembers it."""
        sent = [*self.honest.values(), *uploads]
        directions = np.array([upload.direction for upload in sent], np.float64)
        # float64 is exact here, as no sum of products reaches 2^53.
        gram, headings = directions @ directions.T, self._headings(directions)
        norms = [upload.norm for upload in sent]
        view, self._referee.memory = self._judge(
            gram, headings, norms, directions, np.eye(len(sent))
        )
        return view

    def replay(
        self, carriers: Vector, leans: Floats, probes: Iterable[Vector], norm: float
    ) -> Iterator[PublicView]:
        """Plays the round once for each probe. Each attacker sends its row of `carriers` plus its
        entry of `leans` times the probe, at the length `norm`. The rule remembers none of these.

        This is in single precision: cosines are right to about six digits, of which `spectral`
        reads four.
        """
        honest, count = self.honest.values(), len(self._clients)
        norms = [upload.norm for upload in honest] + [int(norm * ONE)] * len(carriers)
        basis = np.empty((count + 1, carriers.shape[1]), np.float32)
        basis[:count] = [*(upload.direction / UNIT for upload in honest), *carriers]
        mixes = np.eye(count, count + 1)
        mixes[len(honest) :, count] = leans
        products = np.zeros((count + 1, count + 1))
        products[:count, :count] = basis[:count] @ basis[:count].T
        headings = np.append(self._headings(basis[:count]), 0)
        for probe in probes:
            basis[count] = probe
            products[count] = products[:, count] = basis @ probe
            headings[count:] = self._headings(basis[count:])
            scaled = mixes * UNIT / np.sqrt((mixes @ products * mixes).sum(1, keepdims=True))
            gram = scaled @ products @ scaled.T
            gram = np.rint((gram + gram.T) / 2)
            yield self._judge(gram, np.rint(scaled @ headings), norms, basis, scaled)[0]

    def _weights_by_size(self) -> dict[ClientId, float]:
        """Each client's weight among updates of one length at right angles. A rule that flags some
        of those goes by seat alone, and then all count alike."""
        alike, ids = measure(UNIT**2 * np.eye(len(self._seats))), self._terms.ids
        found = weigh(
            self._referee.rule, self._terms, dict.fromkeys(self._seats, ONE), self._seats, alike
        )
        if found.flags or not found.weights:
            return dict.fromkeys(ids, 1.0)
        return dict(zip(ids, map(float, found.weights.integers), strict=True))

    def _headings(self, rows: Vector) -> Floats:
        """Each row's inner product with the direction of the model's last step."""
        if (last := self._course.direction) is None:
            return np.zeros(len(rows))
        return (rows @ last.astype(rows.dtype)).astype(np.float64)

    def _judge(
        self, gram: Floats, headings: Floats, norms: list[int], basis: Vector, mixes: Floats
    ) -> tuple[PublicView, Memory]:
        """Runs the rule on the directions `mixes @ basis`, whose inner products are `gram`. Gives
        the view, and the memory that the round would leave."""
        rows, cohort, seats = np.argsort(self._clients), sorted(self._clients), self._seats
        measurements = measure(gram[np.ix_(rows, rows)], headings[rows], self._course.momentum)
        declared = {seat: norms[row] for seat, row in zip(seats, rows, strict=True)}
        weighing = weigh(
            self._referee.rule, self._terms, declared, seats, measurements, self._memory
        )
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
            weights_by_size=self._by_size,
        )
        scores = {cohort[seat]: score for seat, score in weighing.flags.items()}
        by_client = dict(zip(self._clients, norms, strict=True))
        memory = weighing.memory if weights else self._memory
        return PublicView(sealed, measurements, by_client, scores, fractions), memory
