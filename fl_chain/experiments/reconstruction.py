"""`fl-chain leakage attack`: what the strongest attacker here recovers of single examples.

It is the defender's worst case. Each client takes one step on one example; the attacker has the
update in the clear, the label, the channel, and all the other clients' data.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import log10

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fl_chain.errors import InputError
from fl_chain.lab.catalogue import find_defence
from fl_chain.lab.defence import Context
from fl_chain.lab.denoising import SHARPNESSES, ClassPrior
from fl_chain.lab.inversion import INVERSIONS
from fl_chain.learning.examples import DatasetExamples
from fl_chain.learning.leakage.channel import Channel
from fl_chain.learning.leakage.noisy_site import as_tensors, for_training
from fl_chain.learning.randomness import seeded
from fl_chain.protocol.encoding import Floats, encode
from fl_chain.protocol.model import Model
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.training.datasets import joined
from fl_chain.training.protections import budget_of
from fl_chain.training.workload import load_workload

_MOST_DB = 100


@dataclass(frozen=True)
class Attempt:
    """How well one attack recovered examples from its `target`: single updates, or the sum.

    `baseline_psnr` is what guessing each example's class mean scores. `error` is the mean squared
    error, and `denoised` says whether a denoiser improved on the attack's own output.
    """

    target: str
    method: str
    psnr: float
    baseline_psnr: float
    error: float
    denoised: bool
    images: Tensor = field(repr=False)


class Victim:
    """The client under attack: the first that has at least two examples."""

    def __init__(self, settings: SimulationSettings) -> None:
        on_cpu = {"train": settings.train.model_copy(update={"device": "cpu", "epochs": 1})}
        self.settings, workload = (
            settings,
            load_workload(settings.without_validation().model_copy(update=on_cpu)),
        )
        objective = workload.learner and workload.learner.objective
        if not workload.learner or not objective or not objective.classes or objective.binary:
            raise InputError("these attacks need datasets, and a model with a score for each class")
        self.workload, self.learner, self._model = workload, workload.learner, workload.first
        own, *others = sorted(workload.datasets, key=lambda data: len(data) < 2)
        self.inputs, self.labels = as_tensors(DatasetExamples(own, "the victim's data"))
        self._public = as_tensors(DatasetExamples(joined(others), "the others' data"))
        low, high = map(float, self.inputs.aminmax())
        self._range = (0.0, 1.0) if low >= 0 and high <= 1 else (low, high)

    @cached_property
    def channel(self) -> Channel | None:
        """The noise that the victim adds to its inputs, or None if it adds none."""
        budget = budget_of(self.settings)
        if budget and budget.channel == "parameters":
            raise InputError("these attacks are for noise on the inputs: choose another channel")
        return budget.fit(self.inputs) if budget else None

    def attempts(self, methods: Sequence[str], count: int) -> Iterator[Attempt]:
        """Tries each method on `count` single updates, and on one round's sum. A method that does
        not apply to the model is skipped."""
        channel, shape = self.channel, self.inputs.shape[1:]
        noised = channel.noised(self.inputs.flatten(1)) if channel else self.inputs.flatten(1)
        trained = for_training(noised, channel) if channel else noised
        crowd = min(self.settings.thresholds.clients, len(trained))
        count = min(count, len(trained))
        updates = [self._update(trained[i].view(shape), i) for i in range(max(count, crowd))]
        rule, context = find_defence(self.settings.rule), Context(self.settings.thresholds.hostile)
        opened = rule(np.array(updates[:crowd]), context).update
        groups = {
            "update": [
                (encode(u).direction.astype(float), [i]) for i, u in enumerate(updates[:count])
            ],
            "sum": [(opened, list(range(crowd)))],
        }
        for target, seen in groups.items():
            for method in methods:
                found = [self._invert(method, update, who, trained) for update, who in seen]
                if all(rows is not None for rows in found):
                    rows = torch.cat([rows for rows in found if rows is not None])
                    if channel:
                        rows = torch.lerp(noised.mean(0), rows, 1 / channel.shrinkage)
                    yield self.scored(target, method, rows, channel)

    def scored(self, target: str, method: str, rows: Tensor, channel: Channel | None) -> Attempt:
        """Scores reconstructions of the first examples. `rows` still have the channel's noise, so
        denoisers are tried, and the best result counts."""
        clean, labels = self.inputs[: len(rows)].flatten(1), self.labels[: len(rows)]
        means, guesses = (
            torch.empty_like(rows),
            [rows] + [torch.empty_like(rows) for _ in SHARPNESSES if channel],
        )
        for label in set(labels.tolist()):
            own, public = labels == label, self._public[0][self._public[1] == label].flatten(1)
            public = public if len(public) else self._public[0].flatten(1)
            means[own] = public.mean(0)
            if channel:
                prior = ClassPrior.of(public, channel)
                for guess, sharpness in zip(guesses[1:], SHARPNESSES, strict=True):
                    guess[own] = prior.posterior_mean(rows[own], sharpness)
        guesses = [guess.clamp(*self._range) for guess in guesses]
        errors = [float((guess - clean).square().mean()) for guess in guesses]
        best, baseline = int(np.argmin(errors)), float((means - clean).square().mean())
        images = guesses[best].view(-1, *self.inputs.shape[1:])
        return Attempt(
            target,
            method,
            self._db(errors[best]),
            self._db(baseline),
            errors[best],
            best > 0,
            images,
        )

    def _db(self, error: float) -> float:
        peak = (self._range[1] - self._range[0]) ** 2
        return min(10 * log10(peak / max(error, 1e-30)), _MOST_DB)

    def _update(self, example: Tensor, index: int) -> Floats:
        one = DatasetExamples(TensorDataset(example[None], self.labels[index : index + 1]), "it")
        with seeded(self.settings.seed, index):
            return self.learner.train(self._model, one, 1)

    def _invert(
        self, method: str, update: Floats, who: list[int], trained: Tensor
    ) -> Tensor | None:
        """Reconstructs the examples `who` from an update; None if the method does not apply. Each
        gets the candidate nearest to what was trained on."""
        learner = self.learner
        scaled = update / np.abs(update).max() / 100
        after = [p.detach().clone() for p in self._parameters(self._model.moved_by(scaled))]
        gradients = [
            old.detach() - new
            for old, new in zip(self._parameters(self._model), after, strict=True)
        ]
        with seeded(self.settings.seed, *who):
            spread, module = float(trained.std()), learner.load(self._model)
            found = INVERSIONS[method](
                module, gradients, self.labels[who], self.inputs.shape[1:], spread
            )
        if found is None:
            return None
        return found.flatten(1)[torch.cdist(trained[who], found.flatten(1)).argmin(1)]

    def _parameters(self, model: Model) -> list[Tensor]:
        self.learner.load(model)
        return list(self.learner.trainable)
