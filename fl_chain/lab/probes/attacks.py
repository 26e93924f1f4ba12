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

# Each attacker's part of the cover's centre, and its lean along the probe. The last entry is for
# all the rest, who stay in the middle, so that the crowd looks tight.
_PAIR = [(0.6, -1.0)] * 2 + [(0.75, -0.1)]
_TRIO = [(1.0, -0.5)] * 3 + [(1.0, 0.0)]
# The pair finds more on real data, and the trio finds a slighter lean among sites that are alike.
_FORMATIONS = (_PAIR, _PAIR, _PAIR, _TRIO)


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
    """Leans against a probe, and reads which honest clients are flagged.

    The rule flags a bloc of three or more that lie far out, at either end, on the axis of most
    variance. A few attackers make the probe that axis. Two are too few to be a bloc, so they keep
    their say in who dissents, and a site far along the probe completes the bloc. Three are a bloc
    already, but need not lie as far out, so a site that leans less is flagged with them.

    A flag needs a large cosine, so the probes are not whitened, and one record's hardly moves the
    rule. So the questions are the classes, and a record is put down to the site that has most of
    its class. Without classes, they are the first `records` that it seeks.
    """

    def __init__(self, knowledge: Knowledge, records: int) -> None:
        self._knowledge = knowledge
        self._scores = np.zeros((knowledge.classes or records, len(knowledge.sites)))

    def formation(self, plan: Plan) -> tuple[Vector, Floats]:
        """A row for each attacker, and how much of the probe it adds to that."""
        places = np.array(_FORMATIONS[plan.commits % len(_FORMATIONS)])
        parts, leans = places.take(range(len(plan.cover.noise)), axis=0, mode="clip").T
        return plan.cover.directions(parts, leans), leans

    def probes(self, plan: Plan) -> Iterator[Vector]:
        records = map(plan.records.plain.matrix, range(len(self._scores)))
        matrices = plan.classes.plain if self._knowledge.classes else records
        return map(plan.layer.as_direction, matrices)

    def observe(self, question: int, view: SealedView) -> None:
        """Shares a point among the flagged sites: the more there are, the less a flag says."""
        flagged = np.isin(self._knowledge.sites, view.flagged)
        self._scores[question] += flagged / max(flagged.sum(), 1)

    def guesses(self) -> Guesses:
        if not self._knowledge.classes:
            return Guesses(self._scores, self._scores[:0])
        labels = self._knowledge.sought.targets.flatten().long().numpy()
        return Guesses(self._scores[labels], self._scores)


def _standardised(values: Floats) -> Floats:
    """How far each value is above their mean, in deviations; zeros if all are equal."""
    return (values - values.mean()) / values.std() if np.ptp(values) else np.zeros_like(values)
