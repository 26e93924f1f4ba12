"""The probing attacks, round by round: what each sends, and what it makes of its views.

`ModelAttack` sends the same updates whatever it seeks, so one run answers all its questions. The
others send a probe for one question, a record or a class, so each question needs a play of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fl_chain.lab.probes.differences import HonestSum, class_scores, holder_scores
from fl_chain.lab.probes.planning import Plan
from fl_chain.lab.probes.views import Knowledge, PublicView, SealedView, Vector
from fl_chain.protocol.encoding import Floats

# How much of its cover's centre an attacker keeps, and the length of the probe that it adds. With
# a longer one it is no longer typical, and the rule stops comparing honest clients with it.
_CENTRE_PART, _PROBE_LENGTH = 0.6, 0.45


@dataclass(frozen=True)
class Guesses:
    """An attack's answers, with a column for each site. `holders` has a row for each record, and
    is highest at its likeliest holder. `classes` has a row for each class, which should rise and
    fall with the sites' fractions of it."""

    holders: Floats
    classes: Floats


class ModelAttack:
    """Sends its cover, to have honest clients flagged, and reads the differences between models."""

    def __init__(self, knowledge: Knowledge) -> None:
        self._sites = knowledge.sites
        self._traces = list[tuple[Tensor, Tensor, Tensor]]()
        self._readings, self._fractions = list[Floats](), list[Floats]()

    def observe(self, plan: Plan, view: SealedView) -> None:
        if honest := HonestSum.of(view, plan.cover.directions(), self._sites):
            part, asked = plan.layer.part_of(honest.update), plan.records
            self._traces.append(
                (asked.sharp.along(part), asked.expected, asked.controls.along(part))
            )
            self._readings.append(plan.classes.readings(part) / view.step)
            self._fractions.append(honest.fractions)

    def guesses(self) -> Guesses:
        traces, expected, controls = (torch.stack(c, 1) for c in zip(*self._traces, strict=True))
        fractions = np.array(self._fractions)
        return Guesses(
            holder_scores(traces, expected, controls, fractions),
            class_scores(np.array(self._readings), fractions),
        )


class DistanceAttack:
    """Sends a probe as its whole update, and reads its cosine with every site's. Its questions are
    the first `records` that it seeks, and then the classes."""

    def __init__(self, knowledge: Knowledge, records: int) -> None:
        self._attacker, self._sites = knowledge.attackers[0], knowledge.sites
        self._records = records
        self._scores = np.zeros((records + knowledge.classes, len(self._sites)))

    def probes(self, plan: Plan) -> Iterator[Vector]:
        records = map(plan.records.sharp.matrix, range(self._records))
        return map(plan.layer.as_direction, chain(records, plan.classes.sharp))

    def observe(self, plan: Plan, question: int, view: PublicView) -> None:
        """Adds each site's standing to its score. A round counts by how clear it should be."""
        cosines = view.cosines(self._attacker)
        present = [site for site in self._sites if site in cosines]
        readings = np.array([cosines[site] for site in present])
        if question < self._records:
            worth = float(plan.records.expected[question]) / plan.records.noise
        else:
            worth = plan.classes.clarity[question - self._records]
            readings *= [float(view.norms[site]) for site in present]
        self._scores[question, np.isin(self._sites, present)] += worth * _standardised(readings)

    def guesses(self) -> Guesses:
        return Guesses(*np.split(self._scores, [self._records]))


class FlagAttack:
    """Adds a probe to its cover, and reads which honest clients are flagged.

    The rule flags a client that agrees too little with the crowd, and the attackers are in the
    crowd. So sending a probe's opposite makes a flag likelier for the sites that lie along it, and
    sending the probe makes it less likely. The attackers do each by turns, so that a site which is
    flagged anyway gains nothing. A flag needs a large cosine, so these probes are not whitened.
    The questions are those of `DistanceAttack`.
    """

    def __init__(self, knowledge: Knowledge, records: int) -> None:
        self._sites, self._records = knowledge.sites, records
        self._scores = np.zeros((records + knowledge.classes, len(self._sites)))

    def carriers(self, plan: Plan) -> Vector:
        """A row for each attacker, to which it adds the probe."""
        return plan.cover.directions(_CENTRE_PART, _PROBE_LENGTH)

    def probes(self, plan: Plan) -> Iterator[Vector]:
        records = map(plan.records.plain.matrix, range(self._records))
        for matrix in chain(records, plan.classes.plain):
            yield plan.layer.as_direction(matrix) * np.float32(_sign(plan) * _PROBE_LENGTH)

    def observe(self, plan: Plan, question: int, view: SealedView) -> None:
        self._scores[question] -= _sign(plan) * np.isin(self._sites, view.flagged)

    def guesses(self) -> Guesses:
        return Guesses(*np.split(self._scores, [self._records]))


def _sign(plan: Plan) -> int:
    return 1 if plan.commits % 2 else -1


def _standardised(values: Floats) -> Floats:
    """How far each value is above their mean, in deviations; zeros if all are equal."""
    return (values - values.mean()) / values.std() if np.ptp(values) else np.zeros_like(values)
