"""Attacks that search against the rule's own code.

No two attackers look alike, and none stands out: each uses a real update as its disguise, and a
search tunes how hard each one pulls.
"""

from collections.abc import Callable, Iterable

import numpy as np

from fl_chain.lab.adaptive import Stage, harm
from fl_chain.lab.geometry import unit
from fl_chain.lab.view import View
from fl_chain.protocol.encoding import Floats

_STEPS = 100


def disguise(view: View) -> Floats:
    """Pulls against the honest mean, as hard as this round's verdict allows."""
    stage = Stage(view.honest, unit(-view.mean), unit(view.train(None)))
    trial = stage.for_search(view)

    def score(mix: Floats) -> float:
        return harm(view, trial, trial.median_norm * mixed(mix, trial))

    return stage.median_norm * mixed(search(view, stage, score), stage)


def mixed(mix: Floats, stage: Stage) -> Floats:
    """Builds a direction from each row of `mix`: weights of honest directions, aim and filler."""
    return unit(mix @ np.vstack([unit(stage.honest), stage.aim, stage.filler]))


def search(
    view: View, stage: Stage, score: Callable[[Floats], float], more: Iterable[Floats] = ()
) -> Floats:
    """Starts from the best of a few simple mixes and any `more`, and improves it at random."""
    honest, count = len(stage.honest), view.count
    basis = np.eye(honest + 1 + len(stage.filler))
    # Each attacker opposes, or copies, its own data or one honest client.
    partners = [basis[honest + 1 :][:count], basis[np.arange(count) % honest]]
    starts = [
        sign * partner + pull * basis[honest]
        for partner in partners
        for sign in (-1, 1)
        for pull in (0, 0.25, 0.5, 1, 2)
    ]
    best: Floats = max([*starts, *more], key=score)
    worst_harm = score(best)
    for _ in range(_STEPS):
        mix = best.copy()
        part = honest if view.rng.random() < 0.5 else view.rng.integers(len(basis))
        mix[view.rng.integers(count), part] += view.rng.normal(0, 0.5)
        if (found := score(mix)) > worst_harm:
            best, worst_harm = mix, found
    return best
