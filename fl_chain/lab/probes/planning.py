"""Prepares the attackers' round from the committed model: their cover, and their probes.

The attackers first train their stand-ins as honest sites would train. That shows them what a
typical update looks like, and how strongly a record shows in its holder's update.
"""

from dataclasses import dataclass
from statistics import geometric_mean

import numpy as np
import torch
from torch import Tensor

from fl_chain.lab.probes.views import Knowledge, Records, SealedView, Vector
from fl_chain.lab.probes.whitening import Gradients, Layer, Whitener
from fl_chain.learning.sites import local_update
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model

# The attackers choose among these by trial. Noisy updates call for less whitening.
_RIDGES = (0.003, 0.1, 3.0)
# A class's mean gradient is estimated from few records, and more whitening would bring out theirs.
_CLASS_RIDGE = 0.03
# How many of each stand-in's records are traced.
_TRACED = 256
_TINY = 1e-20


@dataclass(frozen=True)
class Cover:
    """Makes the attackers' updates look as typical as can be.

    `centre` is the mean of the stand-ins' directions, so it agrees with honest sites as they do
    with one another. It is shorter than 1, and each attacker's own `noise` makes up the length.
    Several attackers at the very centre make the crowd look tighter than it is, and so the rule
    may take the honest clients that lie farthest out for a bloc.
    """

    centre: Vector
    noise: Vector
    norm: float

    def directions(self, parts: Floats | float = 1, leans: Floats | float = 0) -> Vector:
        """A row for each attacker, with its part of the centre, and room to lean along a probe."""
        spare = 1 - np.square(parts) * float(self.centre @ self.centre) - np.square(leans)
        of_centre, of_noise = (
            np.asarray(amounts, np.float32).reshape(-1, 1)
            for amounts in (parts, np.sqrt(spare.clip(min=0)))
        )
        return of_centre * self.centre + of_noise * self.noise


@dataclass(frozen=True)
class RecordProbes:
    """One round's probes for the sought records.

    A record's *trace* in an update is its inner product with the record's `sharp` probe. That is
    about `expected` in its holder's update, and noise of deviation `noise` in another. `controls`
    are the probes of records that no honest site holds, and `plain` are the gradients unwhitened.
    """

    sharp: Gradients
    plain: Gradients
    controls: Gradients
    expected: Tensor
    noise: float


@dataclass(frozen=True)
class ClassProbes:
    """One round's probes for the classes, a matrix each. An update's inner product with a `sharp`
    one grows with its site's fraction of that class. `clarity` is that reading's ratio of signal
    to noise, in variance. It falls as the model learns the class. A `plain` one is the class's
    mean gradient, less the mean of all classes'."""

    sharp: Tensor
    plain: Tensor
    clarity: Floats

    def readings(self, part: Tensor) -> Floats:
        """Each sharp probe's inner product with a layer's part of an update."""
        return (self.sharp.flatten(1) @ part.flatten()).double().numpy()


@dataclass(frozen=True)
class Plan:
    """What the attackers have ready for the round that follows `commits` committed models."""

    commits: int
    layer: Layer
    cover: Cover
    records: RecordProbes
    classes: ClassProbes


class Planner:
    """Makes each round's plan, from the attackers' knowledge and the committed model alone."""

    def __init__(self, knowledge: Knowledge, first: Model, seed: int) -> None:
        self._knowledge, self._seed = knowledge, seed
        self._layer = Layer(knowledge.learner, first, knowledge.similar[:8])
        self._whitener = Whitener()
        parts = [knowledge.sought, *(s.records[:_TRACED] for s in knowledge.stand_ins)]
        self._traced = Records.joined(parts)
        ends = np.cumsum([len(part) for part in parts]).tolist()
        self._sought, *self._held = map(slice, [0, *ends], ends)
        self._controls = slice(ends[0], None)
        self._ridge: float | None = None
        # The normal equations of a fit of traces to `_features`, over all rounds so far.
        self._products, self._moments = torch.zeros(2).double(), torch.zeros(2, 2).double()
        self._stand_in_norm, self._norm_ratios = 1.0, list[float]()

    def plan(self, model: Model, commits: int) -> Plan:
        knowledge = self._knowledge
        updates = np.array(
            [
                local_update(stand_in.site, model, self._seed, index, commits)
                for index, stand_in in enumerate(knowledge.stand_ins)
            ],
            np.float32,
        )
        parts = torch.stack([self._layer.part_of(update) for update in updates])
        similar = self._layer.gradients(model, knowledge.similar)
        traced = self._layer.gradients(model, self._traced)
        self._whitener.fit(similar)
        ridge = self._ridge = self._ridge or max(
            _RIDGES, key=lambda ridge: self._separation(self._sharp(traced, ridge), parts)
        )
        return Plan(
            commits,
            self._layer,
            self._cover(updates, commits),
            self._record_probes(traced, parts, ridge),
            self._class_probes(similar, traced, ridge),
        )

    def observe(self, view: SealedView) -> None:
        """Learns from the step how honest norms compare with the stand-ins'."""
        if view.step:
            self._norm_ratios.append(view.step / self._stand_in_norm)

    def _cover(self, updates: Vector, commits: int) -> Cover:
        norms = np.linalg.norm(updates, axis=1, keepdims=True).clip(min=_TINY)
        self._stand_in_norm = float(np.median(norms))
        rng = np.random.default_rng([self._seed, commits])
        noise = rng.standard_normal((len(self._knowledge.attackers), updates.shape[1]), np.float32)
        return Cover(
            (updates / norms).mean(0),
            noise / np.linalg.norm(noise, axis=1, keepdims=True),
            self._stand_in_norm * geometric_mean(self._norm_ratios[-3:] or [1]),
        )

    def _sharp(self, traced: Gradients, ridge: float) -> Gradients:
        """Whitens the traced records, and scales them so that all traces are about as noisy."""
        probes = self._whitener.records(traced, ridge)
        lengths = probes.paired(traced).clamp(min=_TINY).sqrt()
        return Gradients(probes.inputs, probes.pulls / lengths[:, None])

    def _rehearse(self, sharp: Gradients, parts: Tensor) -> tuple[Tensor, float]:
        """The traces of the stand-ins' records in their own updates, and the deviation of the
        traces of records that they do not hold."""
        held = [sharp[rows].along(part) for rows, part in zip(self._held, parts, strict=True)]
        others = torch.cat([sharp[self._sought][:_TRACED].along(part) for part in parts])
        return torch.cat(held), float(others.square().mean().sqrt()) + _TINY

    def _separation(self, sharp: Gradients, parts: Tensor) -> float:
        held, noise = self._rehearse(sharp, parts)
        return float(held.mean()) / noise

    def _record_probes(self, traced: Gradients, parts: Tensor, ridge: float) -> RecordProbes:
        sharp = self._sharp(traced, ridge)
        held, noise = self._rehearse(sharp, parts)
        features = _features(sharp, traced)
        self._products += features[self._controls].T @ held.double() / noise**2
        self._moments += features[self._controls].T @ features[self._controls] / noise**2
        fitted = torch.linalg.pinv(self._moments) @ self._products
        return RecordProbes(
            sharp[self._sought],
            traced[self._sought],
            sharp[self._controls],
            (features[self._sought] @ fitted).clamp(min=0),
            noise,
        )

    def _class_probes(self, similar: Gradients, traced: Gradients, ridge: float) -> ClassProbes:
        if not self._knowledge.classes:
            none = similar.matrix(0)[None][:0]
            return ClassProbes(none, none, np.zeros(0))
        labels = self._knowledge.similar.targets.flatten()
        members = [labels == label for label in range(self._knowledge.classes)]
        means = torch.stack([similar[rows].total() / max(int(rows.sum()), 1) for rows in members])
        sharp = _telling_apart(self._whitener.matrices(means, max(ridge, _CLASS_RIDGE)), means)
        tried, labels = traced[:_TRACED], self._traced[:_TRACED].targets.flatten()
        clarity = [
            _clarity(tried.along(probe), labels == label) for label, probe in enumerate(sharp)
        ]
        return ClassProbes(sharp, means - means.mean(0), np.array(clarity))


def _telling_apart(probes: Tensor, means: Tensor) -> Tensor:
    """Mixes the classes' probes, so that each answers to the mean gradient of its class alone."""
    mixed = torch.linalg.pinv(probes.flatten(1) @ means.flatten(1).T) @ probes.flatten(1)
    return torch.nn.functional.normalize(mixed - mixed.mean(0)).view(means.shape)


def _clarity(readings: Tensor, members: Tensor) -> float:
    """The variance of records' readings that their being of a class explains, over the rest."""
    correlation = torch.corrcoef(torch.stack([readings, members]))[0, 1].nan_to_num()
    explained = float(correlation.clamp(0.1, 0.99)) ** 2
    return explained / (1 - explained)


def _features(sharp: Gradients, traced: Gradients) -> Tensor:
    """What each record would add to its trace under plain training, and under training that clips
    every gradient to one length."""
    plain = sharp.paired(traced).double()
    return torch.stack([plain, plain / traced.paired(traced).clamp(min=_TINY).sqrt()], dim=1)
