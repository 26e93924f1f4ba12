"""The strongest attack that we know against `spectral`.

That rule discounts noise and copies, and cuts along a direction that many updates have in common.
So here no two attackers look alike, and none adds noise: each uses a real update as its disguise,
and a search against the rule itself tunes how hard each one pulls against the honest mean.
"""

import numpy as np

from fl_chain.lab.adaptive import Stage, harm
from fl_chain.lab.geometry import unit
from fl_chain.lab.view import View
from fl_chain.protocol.encoding import Floats

_STEPS = 100


def disguise(view: View) -> Floats:
    """Starts from the most harmful of a few simple mixes, and improves it by random search."""
    own = view.train(None)
    stage = Stage(view.honest, unit(-view.mean), unit(own))
    trial = stage.for_search(view)
    honest, count = len(view.honest), view.count

    def mixed(mix: Floats, on: Stage) -> Floats:
        """Builds an update from each row of `mix`: weights of honest directions, aim and filler."""
        return on.median_norm * unit(mix @ np.vstack([unit(on.honest), on.aim, on.filler]))

    def score(mix: Floats) -> float:
        return harm(view, trial, mixed(mix, trial))

    basis = np.eye(honest + 1 + count)
    # Each attacker opposes, or copies, its own data or one honest client.
    partners = [basis[honest + 1 :], basis[np.arange(count) % honest]]
    starts = [
        sign * partner + pull * basis[honest]
        for partner in partners
        for sign in (-1, 1)
        for pull in (0, 0.25, 0.5, 1, 2)
    ]
    best = max(starts, key=score)
    worst_harm = score(best)
    for _ in range(_STEPS):
        mix = best.copy()
        part = honest if view.rng.random() < 0.5 else view.rng.integers(len(basis))
        mix[view.rng.integers(count), part] += view.rng.normal(0, 0.5)
        if (found := score(mix)) > worst_harm:
            best, worst_harm = mix, found
    return mixed(best, stage)
