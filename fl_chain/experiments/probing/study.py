"""Plays every probing attack on several federations, and hands each attack its party's view."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from fl_chain.errors import RoundFailed
from fl_chain.experiments.probing.federation import ProbedFederation, probed_workload
from fl_chain.experiments.probing.scoring import (
    Figure,
    Trials,
    coordinates_read,
    correlations,
    holders_named,
)
from fl_chain.lab.probes.attacks import DistanceAttack, FlagAttack, Guesses, ModelAttack
from fl_chain.lab.probes.planning import Planner
from fl_chain.lab.probes.unmixing import Unmixer
from fl_chain.protocol.encoding import encode
from fl_chain.simulation.settings import SimulationSettings

HOLDER, CLASS, UPDATE = "holder", "class", "update"
# Each question's heading, and the format of its figures.
_QUESTIONS = {
    HOLDER: ("a record's holder, named", ".1%"),
    CLASS: ("a site's fraction of a class, correlation", ".2f"),
    UPDATE: ("an update's coordinates, read exactly", ".2%"),
}
# How many records `ModelAttack` seeks in a federation. They cost little, as they share one run.
_SOUGHT = 1000

# A question, a party and an attack.
Row = tuple[str, str, str]


@dataclass(frozen=True)
class Study:
    """How much to play. Each of the `federations` has the next seed. The attacks that need a play
    for each record seek about `probes` in each. `records` and `absent` are `ProbedFederation`'s."""

    federations: int
    probes: int
    records: int | None = None
    absent: int = 0

    def figures(self, settings: SimulationSettings) -> list[Figure]:
        found = defaultdict[Row, list[Trials]](list)
        for seed in range(settings.seed, settings.seed + self.federations):
            for row, trials in self._trials(settings.model_copy(update={"seed": seed})):
                if len(trials.scores):
                    found[row].append(trials)
        rows = sorted(found, key=lambda row: list(_QUESTIONS).index(row[0]))
        return [Figure.of(*row, found[row]) for row in rows]

    def _trials(self, settings: SimulationSettings) -> Iterator[tuple[Row, Trials]]:
        workload = probed_workload(settings)
        settings = settings.with_clients(len(workload.sites))
        for count in sorted({1, max(settings.thresholds.hostile, 1)}):
            setup = partial(
                ProbedFederation,
                settings,
                workload,
                count,
                records=self.records,
                absent=self.absent,
                sought=max(self.probes, _SOUGHT),
            )
            clients = "one client" if count == 1 else f"{count} clients"
            federation = setup()
            for attack, guesses in _question(federation, settings, self.probes).items():
                party = (
                    f"{clients} and an edge, or public"
                    if attack == "distances"
                    else f"{clients}, sealed"
                )
                holders = federation.holders[: len(guesses.holders)]
                yield (HOLDER, party, attack), holders_named(guesses.holders, holders)
                yield (
                    (CLASS, party, attack),
                    correlations(guesses.classes, federation.class_fractions),
                )
            # Sites of their own, as those above may have spent their budgets.
            yield (
                (UPDATE, f"{clients} and an edge, or public", "distances"),
                _unmix(setup(), settings.rounds),
            )


def table(figures: list[Figure]) -> list[list[str]]:
    """Formats figures for display. The first row is the header."""
    rows = [["question", "who asks", "through", "result", "standard error", "chance", "trials"]]
    for figure in figures:
        heading, form = _QUESTIONS[figure.question]
        numbers = (format(n, form) for n in (figure.value, figure.error, figure.chance))
        rows.append([heading, figure.party, figure.attack, *numbers, str(figure.trials)])
    return rows


def _question(
    federation: ProbedFederation, settings: SimulationSettings, probes: int
) -> dict[str, Guesses]:
    """Trains the federation while the attackers send their cover, which is `ModelAttack` in full.
    The other attacks' probes are played against each of that run's rounds, and move no model."""
    knowledge, trajectory = federation.knowledge, federation.start
    probes += -probes % len(knowledge.sites)
    planner = Planner(knowledge, trajectory.model, settings.seed)
    by_models, by_flags = ModelAttack(knowledge), FlagAttack(knowledge, probes)
    # One client reads a probe's cosines with all the sites, so more clients would add nothing.
    by_distances = DistanceAttack(knowledge, probes) if len(knowledge.attackers) == 1 else None
    for commits in range(settings.rounds):
        round_ = federation.round(trajectory)
        plan = planner.plan(trajectory.model, commits)
        cover = plan.cover
        view = round_.play([encode(cover.norm * row) for row in cover.directions()]).sealed
        if view.change is None:
            raise RoundFailed(
                f"round {commits + 1} was aborted, as too few clients could take part"
            )
        planner.observe(view)
        by_models.observe(plan, view)
        plays = round_.replay(*by_flags.formation(plan), by_flags.probes(plan), cover.norm)
        for question, shown in enumerate(plays):
            by_flags.observe(question, shown.sealed)
        if by_distances:
            plays = round_.replay(
                np.zeros_like(cover.noise), np.ones(1), by_distances.probes(plan), cover.norm
            )
            for question, shown in enumerate(plays):
                by_distances.observe(plan, question, shown)
        trajectory = trajectory.after(np.asarray(view.change, np.float64))
    guesses = {"models": by_models.guesses(), "flags": by_flags.guesses()}
    return guesses | ({"distances": by_distances.guesses()} if by_distances else {})


def _unmix(federation: ProbedFederation, rounds: int) -> Trials:
    """Reads the first round's updates, for as long as the attackers can have it repeated."""
    knowledge, model = federation.knowledge, federation.start.model
    attack = Unmixer(knowledge.attackers, knowledge.sites, model.dimension)
    for _ in range(rounds):
        round_ = federation.round(federation.start)
        attack.observe(view := round_.play(attack.uploads()))
        if attack.is_done or view.sealed.change is not None:
            break
    read = np.array([attack.directions[site] for site in round_.honest])
    return coordinates_read(read, np.array([sent.direction for sent in round_.honest.values()]))
