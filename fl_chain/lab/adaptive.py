"""Attacks that search, each round, for what harms the rule in use most."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from fl_chain.lab.geometry import coordinates, lengths, unit
from fl_chain.lab.view import View
from fl_chain.protocol.encoding import Floats

# How much of a hostile update points the attack's way; private noise fills up the rest.
_PURITIES = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)


@dataclass(frozen=True)
class Stage:
    """The vectors that an attack mixes: the real ones, or short ones with the same geometry.

    `filler` has a row for each attacker, and harm is how far the aggregate moves along `aim`.
    """

    honest: Floats
    aim: Floats
    filler: Floats

    @property
    def mean(self) -> Floats:
        return np.asarray(self.honest.mean(axis=0))

    @property
    def median_norm(self) -> float:
        return float(np.median(lengths(self.honest)))

    def for_search(self, view: View) -> "Stage":
        if not view.defence.geometric:
            return self
        rows = coordinates(np.vstack([self.honest, self.aim, self.filler]))
        count = len(self.honest)
        return Stage(rows[:count], rows[count], rows[count + 1 :])


Recipe = Callable[[Stage], Floats]


def harm(view: View, stage: Stage, hostile: Floats) -> float:
    updates = np.vstack([stage.honest, np.broadcast_to(hostile, (view.count, stage.aim.size))])
    return float(view.defence(updates, view.context).update @ stage.aim)


def worst(view: View, stage: Stage, recipes: Iterable[Recipe]) -> Floats:
    """The hostile updates of the recipe that does most harm."""
    trial = stage.for_search(view)
    recipe = max(recipes, key=lambda recipe: harm(view, trial, recipe(trial)))
    return np.broadcast_to(recipe(stage), (view.count, stage.aim.size))


def alie(view: View) -> Floats:
    def recipe(z: float) -> Recipe:
        return lambda stage: stage.mean + z * stage.aim

    stage = Stage(view.honest, -view.deviation, view.honest[:0])
    return worst(view, stage, map(recipe, (0.1, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10)))


def ipm(view: View) -> Floats:
    def recipe(strength: float) -> Recipe:
        return lambda stage: strength * stage.aim

    stage = Stage(view.honest, -view.mean, view.honest[:0])
    return worst(view, stage, map(recipe, (0.01, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 100)))


def pull_back(view: View) -> Floats:
    """μ pulled back, plus private noise so that the attackers do not look alike."""

    def recipe(pull: float, noise: float) -> Recipe:
        return lambda stage: stage.mean + pull * stage.aim + noise * stage.filler

    stage = Stage(view.honest, -view.mean, view.deviation * view.noise())
    grid = product((0.5, 1, 1.5, 2, 2.5, 3, 4, 6), (0.5, 1, 2))
    return worst(view, stage, (recipe(*point) for point in grid))


def against_mean(view: View) -> Floats:
    return _filled(view, -view.mean)


def along_deviation(view: View) -> Floats:
    return _filled(view, -view.deviation)


def towards_outlier(view: View) -> Floats:
    """Towards the honest client that agrees least with the mean."""
    return _filled(view, view.honest[np.argmin(unit(view.honest) @ view.mean)])


def tiny_norm(view: View) -> Floats:
    """Against the mean, with a norm that also drags the median down."""
    return _filled(view, -view.mean, scale=1e-4)


def _filled(view: View, direction: Floats, scale: float = 1) -> Floats:
    stage = Stage(view.honest, unit(direction), unit(view.noise()))
    return worst(view, stage, blends(scale))


def blends(scale: float = 1) -> Iterator[Recipe]:
    """The aim and the filler in each proportion, at `scale` times the median norm."""

    def recipe(purity: float) -> Recipe:
        def blend(stage: Stage) -> Floats:
            direction = purity * stage.aim + (1 - purity**2) ** 0.5 * stage.filler
            return scale * stage.median_norm * unit(direction)

        return blend

    return map(recipe, _PURITIES)
