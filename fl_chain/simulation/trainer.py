"""Plays the clients' side of a run: honest training, the attack, and testing the result."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from fl_chain.config.functions import name_of
from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.lab.catalogue import find_attack
from fl_chain.lab.defence import Context, Defence
from fl_chain.lab.poison import BACKDOOR_CLASS, Poison, plain, stamp
from fl_chain.lab.view import View
from fl_chain.learning.examples import Batch, read_all
from fl_chain.learning.leakage.accountant import Accountant
from fl_chain.learning.privacy.account import PrivacyAccount
from fl_chain.learning.randomness import seeded
from fl_chain.protocol.encoding import Floats, checked_norm
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import ClientId
from fl_chain.simulation.aggregators import Aggregator, about
from fl_chain.simulation.records import RoundRecord
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.simulation.workers import SitePool, Train, Update
from fl_chain.training.protections import Marking, protect
from fl_chain.training.workload import Workload
from fl_chain.watermark.key_file import OwnedKey
from fl_chain.watermark.verification import findings

_VALIDATION_EXAMPLES = 100


class Trainer:
    """Chooses a run's attackers and mark owners, gathers each round's updates, and scores models.

    Its randomness depends on the seed, the client and `commits`, the count of committed models, so
    an aborted round changes no later one.
    """

    def __init__(self, settings: SimulationSettings, defence: Defence, workload: Workload) -> None:
        self._settings, self._defence, self._workload = settings, defence, workload
        self._attack = find_attack(settings.attack.name)
        shuffled = np.random.default_rng([settings.seed, 2]).permutation(settings.clients)
        order = list(map(ClientId, shuffled.tolist()))
        count = round(settings.attack.fraction * settings.clients) if self._attack else 0
        self.attackers: list[ClientId] = sorted(order[:count])
        self._honest: list[ClientId] = sorted(order[count:])
        if settings.watermark.owners > len(self._honest):
            raise InputError(
                f"watermark.owners is more than the {len(self._honest)} honest clients"
            )
        self.owners: list[ClientId] = sorted(order[::-1][: settings.watermark.owners])
        objective = workload.learner and workload.learner.objective
        self.pool = SitePool(
            settings, list(workload.sites), objective.classes if objective else None
        )
        self._marks = list[OwnedKey]()
        self._accountants: list[Accountant] = []
        self._privacy_accounts: list[PrivacyAccount] = []

    def protect(
        self, marks: list[OwnedKey], secrets: Path | None, earlier: Sequence[RoundRecord] = ()
    ) -> None:
        """Gives each honest site its noise and, for a mark owner, its mark. A resumed run's privacy
        accounts must cover its `earlier` rounds."""
        sites, self._marks = self.pool.sites, marks
        markings = {mark.client: Marking(mark.key, self.pool.bound_hash) for mark in marks}
        taken_part = Counter(c for record in earlier for c in {*record.invited} - {*record.absent})
        for client in self._honest:
            protected = protect(
                sites[client],
                self._workload,
                self._settings,
                secrets and secrets / f"leakage-{client}",
                markings.get(client),
                secrets and secrets / f"privacy-{client}.json",
            )
            sites[client] = protected.site
            self._accountants += filter(None, [protected.accountant])
            if protected.private:
                protected.private.account.check_covers(taken_part[client], "start a new run")
                self._privacy_accounts.append(protected.private.account)

    def epsilon(self) -> float | None:
        """Returns the greatest ε that an honest client has spent, or None without a budget."""
        return max((account.spent for account in self._privacy_accounts), default=None)

    def findings(self, model: Model) -> list[dict[str, Any]]:
        """Tests `model` for each owner's watermark. The list is empty before the first commit."""
        learner = self._workload.learner
        if not self._marks or learner is None or self.pool.bound is None:
            return []
        return findings(self._marks, self.pool.bound, partial(learner.outputs, learner.load(model)))

    def updates(
        self, train: Train, aggregator: Aggregator, commits: int, done: Callable[[float], None]
    ) -> dict[ClientId, Update]:
        """Returns each invited client's update, or the reason why it has none. `done` is called
        with the fraction of the clients that have trained."""
        invited, hostile = aggregator.invited(), set(self.attackers)
        clients = [client for client in invited if client not in hostile]
        updates: dict[ClientId, Update] = {}
        honest, sent = np.empty((len(clients), self._workload.first.dimension)), list[ClientId]()
        for client, update in zip(
            clients, train(clients, aggregator.model_of, commits, None), strict=True
        ):
            done(len(updates) / len(invited))
            updates[client] = update
            with suppress(UnusableUpdate):  # the aggregator says why
                if not isinstance(update, UnusableUpdate) and checked_norm(update):
                    honest[len(sent)] = update
                    updates[client] = honest[len(sent)]
                    sent.append(client)
        # Where clients are drawn, a new size would reach the contract's draws a model late.
        is_counted = self._settings.sizes is None and len(invited) == self._settings.clients
        if is_counted and (sizes := self.pool.reported_sizes(sent)):
            aggregator.register(sizes)
        if attackers := [client for client in invited if client in hostile]:
            model, *_ = map(aggregator.model_of, attackers)
            context = about(aggregator, [*sent, *attackers], self.context(model, commits))
            known = honest[: len(sent)]
            updates |= self._hostile_updates(train, attackers, known, model, commits, context)
        return {client: updates[client] for client in invited}

    def context(self, model: Model, commits: int) -> Context:
        """Builds what a plaintext rule or an attack may use beside the updates: f, seeded
        randomness and, given a test set, a function that scores an update of `model`."""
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

    def test(self, model: Model, number: int, threshold: float | None = None) -> dict[str, Any]:
        """Scores a model for its round's record. `backdoor` is the fraction of other classes' test
        inputs that the trigger turns to its class."""
        learner, test = self._workload.learner, self._workload.test
        plants_backdoor = name_of(self._settings.attack.name).endswith("backdoor")
        with seeded(self._settings.seed):
            scores = asdict(self._workload.scores(model, number, threshold))
            if learner and test is not None and plants_backdoor:
                batches = map(plain, read_all(test))
                others = ((x[y != BACKDOOR_CLASS], y[y != BACKDOOR_CLASS]) for x, y in batches)
                triggered = (stamp(x, y, self.pool.classes or 0) for x, y in others if len(y))
                scores["backdoor"] = learner.test(model, triggered).accuracy
        if found := self.findings(model):
            scores["trigger_accuracy"] = fmean(mark["hits"] / mark["triggers"] for mark in found)
            scores["mark_p_value"] = max(mark["p_value"] for mark in found)
        return scores | {"leakage": max((a.spent for a in self._accountants), default=None)}

    def _hostile_updates(
        self,
        train: Train,
        attackers: list[ClientId],
        honest: Floats,
        model: Model,
        commits: int,
        context: Context,
    ) -> dict[ClientId, Update]:
        """Runs the attack, which sees the `honest` updates, and returns each attacker's own."""
        assert self._attack is not None

        def own_updates(poison: Poison | None) -> Floats:
            trained = train(attackers, lambda _: model, commits, poison)
            nothing = np.zeros(model.dimension)
            return np.array([nothing if isinstance(u, UnusableUpdate) else u for u in trained])

        view = View(
            known=honest,
            count=len(attackers),
            model=model.vector,
            train=own_updates,
            defence=self._defence,
            context=context,
            rng=np.random.default_rng([self._settings.seed, 5, commits]),
            round=commits + 1,
            rounds=self._settings.rounds,
        )
        with np.errstate(all="ignore"):  # a model that the attack has wrecked
            hostile = self._attack(view)
        if hostile is None:
            return dict.fromkeys(attackers, UnusableUpdate("it had no update"))
        if np.shape(hostile) != (view.count, model.dimension):
            raise InputError(
                f"the attack must give {view.count} × {model.dimension} values, a row for each "
                f"attacker, not shape {np.shape(hostile)}"
            )
        return dict(zip(attackers, np.asarray(hostile, np.float64), strict=True))
