"""Sets up a simulated federation to be probed: its honest sites, their secrets, and what the
attackers know beforehand."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fl_chain.config.functions import name_of
from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.experiments.probing.rounds import ProbedRound, Referee
from fl_chain.lab.probes.views import Knowledge, Records, StandIn
from fl_chain.learning.data.splits import SPLITS, Indices
from fl_chain.learning.examples import DatasetExamples, Examples
from fl_chain.learning.sites import DatasetSite, Site, local_update
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import ClientId
from fl_chain.protocol.rules import RULES
from fl_chain.protocol.server_step import Trajectory
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.training.protections import protect
from fl_chain.training.workload import Workload, load_workload

_STAND_INS = 4
# The attackers need this many records of their own, and whiten by at most that many.
_FEWEST_KNOWN, _MOST_SIMILAR = 16, 4000


def probed_workload(settings: SimulationSettings) -> Workload:
    """Loads the workload on the CPU, or raises `InputError` if the probes cannot run on it."""
    if name_of(settings.rule) not in RULES:
        raise InputError(
            f"the rule {name_of(settings.rule)} runs in plaintext, where nothing is hidden: "
            f"probe {', '.join(RULES)}"
        )
    if settings.attack.name != "none" or settings.watermark.owners:
        raise InputError(
            "the probes play no other attack and no watermark: unset attack.name and "
            "watermark.owners"
        )
    on_cpu = {"train": settings.train.model_copy(update={"device": "cpu"})}
    workload = (
        None
        if settings.flower.client
        else load_workload(settings.without_validation().model_copy(update=on_cpu))
    )
    if not workload or len(workload.datasets) < len(workload.sites):
        raise InputError("the probes need the sites' records, and Flower clients keep theirs")
    if workload.learner and not workload.learner.objective:
        workload.learner.infer_objective(DatasetExamples(max(workload.datasets, key=len), "a site"))
    return workload


class ProbedFederation:
    """A federation in which `count` clients, drawn at random, probe the rest.

    Each site keeps at most `records` of its examples, and `absent` sites miss each round. The
    attackers seek about `sought` records, equally many of each site's. Only `knowledge` is theirs
    to see; `holders` and `class_fractions` are the right answers, by index in `knowledge.sites`.
    """

    def __init__(
        self,
        settings: SimulationSettings,
        workload: Workload,
        count: int,
        *,
        records: int | None,
        absent: int,
        sought: int,
    ) -> None:
        self._settings, self.start = settings, Trajectory(workload.first, settings.server.step)
        self._rng = rng = np.random.default_rng([settings.seed, 7, count])
        rule, hostile = RULES[name_of(settings.rule)], settings.thresholds.hostile
        data = {
            ClientId(client): DatasetExamples(dataset, f"client {client}'s data")
            for client, dataset in enumerate(workload.datasets)
        }
        attackers = sorted(map(ClientId, rng.permutation(len(data))[:count].tolist()))
        held = {client: self._read(own, records) for client, own in data.items() if len(own)}
        sizes = settings.sizes_given([len(held.get(client, ())) for client in data])
        self._referee = Referee(rule, hostile, sizes)
        own = [held.pop(client) for client in attackers if client in held]
        self._present = min(settings.thresholds.clients - count, len(held)) - absent
        if self._present + count < (fewest := rule.min_clients(hostile)):
            raise InputError(
                f"a round needs {fewest} clients, but only {max(self._present, 0) + count} would "
                "take part: the others are absent or have no records"
            )
        self._sites = {client: _site(workload, settings, part) for client, part in held.items()}

        classes = _classes(workload, next(iter(held.values())))
        self.class_fractions = np.array([_fractions(part, classes) for part in held.values()]).T
        self.holders, wanted = self._draw_sought(list(held.values()), sought)
        known = [*own, *(self._read(test, None) for test in filter(None, [workload.test]))]
        if sum(map(len, known)) < _FEWEST_KNOWN:
            raise InputError(
                f"the attackers need {_FEWEST_KNOWN} records like the sites', from their own data "
                f"and the test set, but have {sum(map(len, known))}: give a larger data.test"
            )
        pool = Records.joined(known)
        pool = pool[rng.permutation(len(pool))]
        similar = min(len(pool) // 2, _MOST_SIMILAR)
        # The shared learner holds an honest site's weights after training, so they get their own.
        theirs = replace(workload, sites=[], learner=deepcopy(workload.learner))
        size = int(np.median([len(part) for part in held.values()]))
        stand_ins = [
            StandIn(_RenewedSite(partial(_site, theirs, settings, part)), part)
            for part in self._draw_stand_ins(pool[similar:], size, classes)
        ]
        assert theirs.learner
        self.knowledge = Knowledge(
            attackers, list(held), theirs.learner, wanted, pool[:similar], stand_ins, classes
        )

    def round(self, trajectory: Trajectory) -> ProbedRound:
        """Has the honest sites train the last model. Who takes part depends on the count of
        commits alone, so a repeated round has the same clients. The attackers always have seats."""
        seed, model, commits = self._settings.seed, trajectory.model, trajectory.commits
        drawn = np.random.default_rng([seed, 8, commits]).permutation(list(self._sites))
        updates, failures = dict[ClientId, Floats](), list[UnusableUpdate]()
        for client in sorted(drawn[: self._present].tolist()):
            try:
                updates[client] = local_update(self._sites[client], model, seed, client, commits)
            except UnusableUpdate as failure:
                failures.append(failure)
        if not updates:
            raise UnusableUpdate(f"no site has an update for round {commits + 1}: {failures[0]}")
        return ProbedRound(self._referee, trajectory.course, updates, self.knowledge.attackers)

    def _read(self, examples: Examples, most: int | None) -> Records:
        """Reads at most `most` of the examples, in random order."""
        inputs, targets = examples.batch(
            torch.from_numpy(self._rng.permutation(len(examples))[:most])
        )
        if not isinstance(inputs, torch.Tensor):
            raise InputError("the probes need each record's input to be one tensor")
        return Records(inputs, targets)

    def _draw_sought(self, held: list[Records], count: int) -> tuple[Indices, Records]:
        """Takes one record from every site, in random order, again and again. So any whole number
        of such turns has equally many from each. A small site's records may come up twice."""
        turns = [self._rng.permutation(len(held)) for _ in range(-(-count // len(held)))]
        records = [
            held[site][np.array([turn % len(held[site])])]
            for turn, sites in enumerate(turns)
            for site in sites
        ]
        return np.concatenate(turns), Records.joined(records)

    def _draw_stand_ins(self, pool: Records, size: int, classes: int) -> Iterator[Records]:
        """Draws `size` records for each stand-in, with its classes skewed as by `data.split`."""
        kind, _, skew = self._settings.data.split.partition(":")
        labels = pool.targets.flatten().long().numpy() if classes else np.zeros(len(pool), np.int64)
        parts = SPLITS[kind if classes else "iid"](
            labels, self._settings.clients, float(skew or 0), self._rng
        )
        for part in islice(cycle(filter(len, parts)), _STAND_INS):
            odds = np.ones(len(pool))
            if kind != "iid":
                odds = (np.bincount(labels[part], minlength=classes) / np.bincount(labels).clip(1))[
                    labels
                ]
            repeats = size > int(np.count_nonzero(odds))
            yield pool[self._rng.choice(len(pool), size, repeats, odds / odds.sum())]


def _site(workload: Workload, settings: SimulationSettings, records: Records) -> Site:
    """A site that trains on `records`, under the protections that the settings ask for."""
    assert workload.learner
    examples = DatasetExamples(TensorDataset(records.inputs, records.targets), "its data")
    return protect(DatasetSite(workload.learner, examples), workload, settings, None, None).site


class _RenewedSite:
    """A stand-in's site, which starts afresh when its budget is spent. It trains in every round,
    so it may need more than an honest site that is invited only to some."""

    def __init__(self, make: Callable[[], Site]) -> None:
        self._make, self._site = make, make()

    def train(self, model: Model, number: int) -> Floats:
        try:
            return self._site.train(model, number)
        except UnusableUpdate:
            self._site = self._make()
            return self._site.train(model, number)


def _classes(workload: Workload, sample: Records) -> int:
    """The count of classes, where each record has one of them as its target; otherwise 0."""
    objective = workload.learner and workload.learner.objective
    return (objective.classes or 0) if objective and sample.targets[0].numel() == 1 else 0


def _fractions(records: Records, classes: int) -> list[float]:
    return [float((records.targets == label).double().mean()) for label in range(classes)]
