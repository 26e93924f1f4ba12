"""The clients' side of a run: honest training, the attack, and testing the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from fl_chain.errors import InputError
from fl_chain.lab.defence import Context, Defence
from fl_chain.lab.geometry import lengths
from fl_chain.lab.poison import BACKDOOR_CLASS, Poison, Poisoned, stamp
from fl_chain.lab.view import View
from fl_chain.learning.examples import DatasetExamples, Examples, read_all
from fl_chain.learning.learner import Learner, seeded
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model
from fl_chain.simulation.plugins import find_attack
from fl_chain.simulation.settings import Settings
from fl_chain.simulation.sources import Data

_VALIDATION_EXAMPLES = 100


@dataclass(frozen=True)
class Scores:
    """`backdoor` is the share of other classes' test inputs that the trigger turns to its class."""

    accuracy: float | None = None
    backdoor: float | None = None


class Trainer:
    """All randomness depends on the seed, the client and `commits`, the count of committed models:
    so an aborted round changes no later one."""

    def __init__(
        self,
        settings: Settings,
        defence: Defence,
        make_model: Callable[[], nn.Module],
        client_datasets: Sequence[Data],
        test: Data | None,
    ) -> None:
        self._settings, self._defence = settings, defence
        self._attack = find_attack(settings.attack.name)
        self._examples = [
            DatasetExamples(dataset, f"client {client}'s data")
            for client, dataset in enumerate(client_datasets)
        ]
        self._test = None if test is None else DatasetExamples(test, "the test set")
        if self._test is not None and len(self._test) == 0:
            raise InputError("the test set is empty")
        if not any(map(len, self._examples)):
            raise InputError("no client has any example")
        with seeded(settings.seed):
            self.learner = Learner(make_model(), settings.train.device)
            self._classes = self.learner.count_classes(max(self._examples, key=len))

        order = np.random.default_rng([settings.seed, 2]).permutation(settings.clients).tolist()
        count = round(settings.attack.fraction * settings.clients) if self._attack else 0
        self.attackers: list[int] = sorted(order[:count])
        self._honest: list[int] = sorted(order[count:])

    def updates(
        self, model_of: Callable[[int], Model], commits: int, done: Callable[[float], None]
    ) -> list[Floats | None]:
        """Each client's update of the model that `model_of` gives it. `done` hears of progress."""
        models = [model_of(client) for client in range(len(self._examples))]
        honest = np.empty((len(self._honest), models[0].dimension))
        for row, client in enumerate(self._honest):
            done(row / len(models))
            honest[row] = self._train(client, models[client], commits, None)
        updates: dict[int, Floats] = dict(zip(self._honest, honest, strict=True))
        if self.attackers:
            updates |= self._hostile_updates(honest, models[self.attackers[0]], commits)
        return [updates.get(client) for client in range(len(models))]

    def context(self, model: Model, commits: int) -> Context:
        seed, hostile, test = self._settings.seed, self._settings.thresholds.hostile, self._test
        rng = np.random.default_rng([seed, 4, commits])
        if test is None:
            return Context(hostile, rng)

        @cache
        def held() -> list[tuple[Tensor, Tensor]]:
            order = np.random.default_rng([seed, 3]).permutation(len(test))
            return [test.batch(torch.from_numpy(order[:_VALIDATION_EXAMPLES]))]

        def validate(update: Floats) -> tuple[float, float]:
            accuracy, loss = self.learner.test(model.moved_by(update), held())
            return 1 - accuracy, loss

        return Context(hostile, rng, validate)

    def test(self, model: Model) -> Scores:
        if self._test is None:
            return Scores()
        with seeded(self._settings.seed):
            accuracy, _ = self.learner.test(model, read_all(self._test))
            if not self._settings.attack.name.endswith("backdoor"):
                return Scores(accuracy)
            others = (
                (x[y != BACKDOOR_CLASS], y[y != BACKDOOR_CLASS]) for x, y in read_all(self._test)
            )
            triggered = (stamp(x, y, self._classes) for x, y in others if len(y))
            return Scores(accuracy, self.learner.test(model, triggered)[0])

    def _train(self, client: int, model: Model, commits: int, poison: Poison | None) -> Floats:
        settings, train = self._settings, self._settings.train
        examples: Examples = self._examples[client]
        if poison:
            if settings.attack.samples is not None:
                poison = replace(poison, share=settings.attack.samples)
            examples = Poisoned(examples, poison, self._classes)
        with seeded(settings.seed, client, commits):
            return self.learner.train(
                model,
                examples,
                rate=train.rate,
                batch=train.batch,
                epochs=train.epochs,
                steps=train.steps,
            )

    def _hostile_updates(self, honest: Floats, model: Model, commits: int) -> dict[int, Floats]:
        assert self._attack is not None

        def train(poison: Poison | None) -> Floats:
            return np.array([self._train(c, model, commits, poison) for c in self.attackers])

        norms = lengths(honest)
        sent = np.isfinite(norms) & (norms > 0)
        view = View(
            known=honest if sent.all() else honest[sent],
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
            return {}
        if np.shape(hostile) != (view.count, model.dimension):
            raise InputError(
                f"the attack must give {view.count} × {model.dimension} values, a row for each "
                f"attacker, not shape {np.shape(hostile)}"
            )
        return dict(zip(self.attackers, np.asarray(hostile, np.float64), strict=True))
