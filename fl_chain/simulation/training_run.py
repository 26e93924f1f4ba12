"""A whole training run through the private protocol."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fl_chain.chain.abi import SHIPPED
from fl_chain.errors import InputError
from fl_chain.lab.attacks import ATTACKS
from fl_chain.learning.examples import DatasetExamples, Examples
from fl_chain.learning.learner import Learner, seeded
from fl_chain.node.client import Client
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model
from fl_chain.simulation.display import Display
from fl_chain.simulation.federation import LocalFederation
from fl_chain.simulation.records import RoundRecord, Run
from fl_chain.simulation.run_folder import RunFolder, check_unused, fresh_path
from fl_chain.simulation.settings import Settings
from fl_chain.simulation.sources import Data, prepare


def simulate(
    make_model: Callable[[], nn.Module],
    client_datasets: Sequence[Data],
    test: Data | None = None,
    *,
    out: str | Path | None = None,
    progress: bool = True,
    rpc: str | None = None,
    artifacts: str | Path = SHIPPED,
    **settings: Any,
) -> Run:
    """Trains a classifier on one dataset a client. `settings` are those of `fl-chain simulate`, as
    in `rounds=10, train={"rate": 0.05}`. With `out`, it leaves a run folder."""
    if isinstance(make_model, nn.Module):
        make_model = partial(copy.deepcopy, make_model)
    if not isinstance(client_datasets, Sequence):
        raise InputError("client_datasets must be a list with one dataset for each client")
    parsed = Settings.of({"clients": len(client_datasets)}, settings)
    if parsed.clients != len(client_datasets):
        raise InputError(
            f"clients is {parsed.clients}, but there are {len(client_datasets)} datasets"
        )
    for name in {"model", "data"} & parsed.model_fields_set:
        raise InputError(f"simulate() takes its {name} as an argument, not as a setting")
    training = _Training(parsed, make_model, client_datasets, test)
    shown = parsed.model_dump(exclude={"model", "data"})
    return training.run(None if out is None else Path(out), shown, progress, rpc, artifacts)


def simulate_from(
    settings: Settings,
    out: Path | None = None,
    *,
    rpc: str | None = None,
    artifacts: str | Path = SHIPPED,
) -> Run:
    """A run whose model and data the settings name. It always leaves a run folder."""
    if out:
        check_unused(out)
    training = _Training(settings, *prepare(settings))
    return training.run(out or fresh_path(), settings.model_dump(), True, rpc, artifacts)


class _Training:
    def __init__(
        self,
        settings: Settings,
        make_model: Callable[[], nn.Module],
        client_datasets: Sequence[Data],
        test: Data | None,
    ) -> None:
        self._settings = settings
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
            self._learner = Learner(make_model())
            self._classes = self._learner.count_classes(max(self._examples, key=len))
        attack = settings.attack
        count = 0 if attack.name == "none" else round(attack.fraction * settings.clients)
        chosen = np.random.default_rng([settings.seed, 2]).permutation(settings.clients)[:count]
        self._attackers: list[int] = sorted(chosen.tolist())

    def run(
        self,
        out: Path | None,
        shown_settings: dict[str, Any],
        progress: bool,
        rpc: str | None,
        artifacts: str | Path,
    ) -> Run:
        settings, model = self._settings, self._learner.snapshot()
        terms = settings.model_dump(exclude={"rounds", "seed", "model", "train", "data", "attack"})
        records: list[RoundRecord] = []
        with (
            LocalFederation(**terms, rpc=rpc, artifacts=artifacts) as federation,
            Display(settings, progress) as display,
        ):
            folder = RunFolder(out, federation.contract) if out else None
            federation.publish(model)
            display.start(federation.address, model.dimension, self._attackers)
            for commits in range(settings.rounds):
                try:
                    model, record = self._play_round(federation, display, commits)
                    records.append(record)
                finally:  # a failed round's transactions say why it failed
                    if folder:
                        folder.save(model, self._summary(federation, records, shown_settings))
                display.round(record)
        module = self._learner.load(model)
        run = Run(records[-1].accuracy, model.hash.hex(), self._attackers, out, module, records)
        display.finish(run)
        return run

    def _play_round(
        self, federation: LocalFederation, display: Display, commits: int
    ) -> tuple[Model, RoundRecord]:
        start = time.perf_counter()
        updates = []
        for client in federation.clients:
            display.working(commits + client.index / (2 * len(federation.clients)), "training")
            updates.append(self._train(client, commits))
        training = time.perf_counter() - start

        display.working(commits + 0.5, "sharing")
        federation.submit(updates)
        result = federation.finish()
        model = federation.clients[0].fetch_model()
        with seeded(self._settings.seed):
            accuracy = None if self._test is None else self._learner.accuracy(model, self._test)
        return model, RoundRecord.of(result, accuracy, training)

    def _train(self, client: Client, commits: int) -> Floats:
        settings, examples = self._settings, self._examples[client.index]
        model = client.fetch_model()

        def train(data: Examples) -> Floats:
            return self._learner.train(model, data, **settings.train.model_dump())

        # By the count of committed models, so that an aborted round changes no later one.
        with seeded(settings.seed, client.index, commits):
            if client.index in self._attackers:
                return ATTACKS[settings.attack.name](train, examples, self._classes)
            return train(examples)

    def _summary(
        self, federation: LocalFederation, records: list[RoundRecord], settings: dict[str, Any]
    ) -> dict[str, object]:
        return {
            "accuracy": records[-1].accuracy if records else None,
            "attackers": self._attackers,
            "contract": federation.address,
            "settings": settings,
            "rounds": [asdict(record) for record in records],
        }
