"""The clients' side of a run: honest training, the attack, and testing the result."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, partial
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.lab.defence import Context, Defence
from fl_chain.lab.poison import BACKDOOR_CLASS, Poison, Poisoned, plain, stamp
from fl_chain.lab.view import View
from fl_chain.learning.examples import Batch, read_all
from fl_chain.learning.leakage.accountant import Accountant
from fl_chain.learning.leakage.noisy_site import NoisySite
from fl_chain.learning.randomness import seeded
from fl_chain.learning.sites import DatasetSite, local_update
from fl_chain.protocol.encoding import Floats, checked_norm
from fl_chain.protocol.model import Model
from fl_chain.simulation.owners import findings
from fl_chain.simulation.plugins import find_attack
from fl_chain.simulation.safeguards import marking, noised
from fl_chain.simulation.settings import Settings
from fl_chain.simulation.workload import Workload
from fl_chain.watermark.key_file import Owned

_VALIDATION_EXAMPLES = 100


Update = Floats | UnusableUpdate


class Trainer:
    """All randomness depends on the seed, the client and `commits`, the count of committed models:
    so an aborted round changes no later one."""

    def __init__(self, settings: Settings, defence: Defence, workload: Workload) -> None:
        self._settings, self._defence, self._workload = settings, defence, workload
        self._attack = find_attack(settings.attack.name)
        order = np.random.default_rng([settings.seed, 2]).permutation(settings.clients).tolist()
        count = round(settings.attack.fraction * settings.clients) if self._attack else 0
        self.attackers: list[int] = sorted(order[:count])
        self._honest: list[int] = sorted(order[count:])
        if settings.watermark.owners > len(self._honest):
            raise InputError(
                f"watermark.owners is more than the {len(self._honest)} honest clients"
            )
        self.owners: list[int] = sorted(order[::-1][: settings.watermark.owners])
        # The hash of the first model that a round committed, which watermarks' labels follow from.
        self.bound: bytes | None = None
        self._sites, self._marks = list(workload.sites), list[Owned]()
        self._accountants: list[Accountant] = []

    def safeguard(self, marks: list[Owned], secrets: Path | None) -> None:
        """Attackers noise nothing."""
        settings, sites, self._marks = self._settings, self._sites, marks
        for client in self._honest:
            sites[client] = noised(
                sites[client], settings, secrets and secrets / f"leakage-{client}"
            )
        self._accountants = [site.accountant for site in sites if isinstance(site, NoisySite)]
        for mark in marks:
            site = sites[mark.client]
            sites[mark.client] = marking(
                site, self._workload, settings, mark.key, lambda: self.bound
            )

    def findings(self, model: Model) -> list[dict[str, Any]]:
        learner = self._workload.learner
        if not self._marks or learner is None or self.bound is None:
            return []
        return findings(self._marks, self.bound, partial(learner.outputs, learner.load(model)))

    def updates(
        self, model_of: Callable[[int], Model], commits: int, done: Callable[[float], None]
    ) -> list[Update]:
        """Each client's update of the model that `model_of` gives it, or why it has none. `done`
        hears of progress."""
        updates: dict[int, Update] = {}
        honest, sent = np.empty((len(self._honest), self._workload.first.dimension)), 0
        for client in self._honest:
            done(len(updates) / self._settings.clients)
            try:
                honest[sent] = self._train(client, model_of(client), commits, None)
                checked_norm(honest[sent])
            except UnusableUpdate as excuse:
                updates[client] = excuse
            else:
                updates[client], sent = honest[sent], sent + 1
        if self.attackers:
            model, *_ = map(model_of, self.attackers)
            updates |= self._hostile_updates(honest[:sent], model, commits)
        return [updates[client] for client in range(self._settings.clients)]

    def context(self, model: Model, commits: int) -> Context:
        seed, hostile = self._settings.seed, self._settings.thresholds.hostile
        learner, test = self._workload.learner, self._workload.test
        rng = np.random.default_rng([seed, 4, commits])
        if learner is None or test is None:
            return Context(hostile, rng)

        @cache
        def held() -> list[Batch]:
            order = np.random.default_rng([seed, 3]).permutation(len(test))
            return [test.batch(torch.from_numpy(order[:_VALIDATION_EXAMPLES]))]

        def validate(update: Floats) -> tuple[float, float]:
            scores = learner.test(model.moved_by(update), held())
            loss = inf if scores.loss is None else scores.loss
            return loss if scores.accuracy is None else 1 - scores.accuracy, loss

        return Context(hostile, rng, validate)

    def test(self, model: Model, number: int) -> dict[str, Any]:
        """The scores. `backdoor` is the share of other classes' test inputs that the trigger turns
        to its class."""
        learner, test = self._workload.learner, self._workload.test
        with seeded(self._settings.seed):
            scores = asdict(self._workload.scores(model, number))
            if learner and test is not None and self._settings.attack.name.endswith("backdoor"):
                batches = map(plain, read_all(test))
                others = ((x[y != BACKDOOR_CLASS], y[y != BACKDOOR_CLASS]) for x, y in batches)
                triggered = (stamp(x, y, self._classes()) for x, y in others if len(y))
                scores["backdoor"] = learner.test(model, triggered).accuracy
        if found := self.findings(model):
            scores["trigger_accuracy"] = fmean(mark["hits"] / mark["triggers"] for mark in found)
        return scores | {"leakage": max((a.spent for a in self._accountants), default=None)}

    def _classes(self) -> int:
        objective = self._workload.learner and self._workload.learner.objective
        if not objective or not objective.classes:
            raise InputError(f"{self._settings.attack.name} needs a classifier, and a test set")
        return objective.classes

    def _train(self, client: int, model: Model, commits: int, poison: Poison | None) -> Floats:
        settings, site = self._settings, self._sites[client]
        if poison:
            if not isinstance(site, DatasetSite):
                raise InputError(f"{settings.attack.name} cannot reach a Flower client's data")
            if settings.attack.samples is not None:
                poison = replace(poison, share=settings.attack.samples)
            if len(site.examples):
                plain(site.examples.batch(torch.arange(1)))
            site = replace(site, examples=Poisoned(site.examples, poison, self._classes()))
        return local_update(site, model, settings.seed, client, commits)

    def _hostile_updates(self, honest: Floats, model: Model, commits: int) -> dict[int, Update]:
        assert self._attack is not None

        def train(poison: Poison | None) -> Floats:
            rows = np.zeros((len(self.attackers), model.dimension))
            for row, client in zip(rows, self.attackers, strict=True):
                with suppress(UnusableUpdate):
                    row[:] = self._train(client, model, commits, poison)
            return rows

        view = View(
            known=honest,
            count=len(self.attackers),
            model=model.vector,
            train=train,
            defence=self._defence,
            context=self.context(model, commits),
            rng=np.random.default_rng([self._settings.seed, 5, commits]),
        )
        with np.errstate(all="ignore"):  # a model that the attack has wrecked
            hostile = self._attack(view)
        if hostile is None:
            return dict.fromkeys(self.attackers, UnusableUpdate("it had no update"))
        if np.shape(hostile) != (view.count, model.dimension):
            raise InputError(
                f"the attack must give {view.count} × {model.dimension} values, a row for each "
                f"attacker, not shape {np.shape(hostile)}"
            )
        return dict(zip(self.attackers, np.asarray(hostile, np.float64), strict=True))
