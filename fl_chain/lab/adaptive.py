"""Attacks that try candidates against the rule in use each round, and send the most harmful.

μ and σ are the mean and the deviation of the honest updates, coordinate by coordinate.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from fl_chain.lab.defence import Context
from fl_chain.lab.geometry import coordinates, lengths, unit
from fl_chain.lab.view import View
from fl_chain.protocol.encoding import UNIT, Floats

# How much of a hostile update points the attack's way; private noise fills up the rest.
_PURITIES = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)


@dataclass(frozen=True)
class Stage:
    """The vectors from which an attack builds its updates: the real ones, or short stand-ins with
    the same inner products.

    The attack tries to move the aggregate along `aim`. `filler` has a row for each attacker, to
    make their updates differ. Stand-ins come with a `context` of their own.
    """

    honest: Floats
    aim: Floats
    filler: Floats
    context: Context | None = None

    @property
    def mean(self) -> Floats:
        return np.asarray(self.honest.mean(axis=0))

    @property
    def median_norm(self) -> float:
        return float(np.median(lengths(self.honest)))

    def for_search(self, view: View) -> "Stage":
        """Returns short stand-ins for a faster search, if the rule depends only on inner products;
        otherwise the real vectors."""
        if not view.defence.geometric:
            return self
        course, count = view.context.course, len(self.honest)
        rows = coordinates(np.vstack([self.honest, self.aim, self.filler, view.last_step * UNIT]))
        if course.direction is not None:
            course = replace(course, direction=np.rint(rows[-1]).astype(np.int64))
        context = replace(view.context, course=course)
        return Stage(rows[:count], rows[count], rows[count + 1 : -1], context)


# One candidate attack: it builds the hostile updates from a stage's vectors.
Candidate = Callable[[Stage], Floats]


def harm(view: View, stage: Stage, hostile: Floats) -> float:
    """Runs the rule with these hostile updates, and returns how far the aggregate moves along the
    aim."""
    updates = np.vstack([stage.honest, np.broadcast_to(hostile, (view.count, stage.aim.size))])
    return float(view.defence(updates, stage.context or view.context).update @ stage.aim)


def worst(view: View, stage: Stage, recipes: Iterable[Candidate]) -> Floats:
    """Tries each recipe, and returns the hostile updates of the one that does most harm."""
    trial = stage.for_search(view)
    recipe = max(recipes, key=lambda recipe: harm(view, trial, recipe(trial)))
    return np.broadcast_to(recipe(stage), (view.count, stage.aim.size))


def alie(view: View) -> Floats:
    """Sends μ − z·σ (A Little Is Enough), with the most harmful z."""

    def recipe(z: float) -> Candidate:
        return lambda stage: stage.mean + z * stage.aim

    stage = Stage(view.honest, -view.deviation, view.honest[:0])
    return worst(view, stage, map(recipe, (0.1, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10)))


def ipm(view: View) -> Floats:
    """Sends −τ·μ (inner-product manipulation), with the most harmful τ."""

    def recipe(strength: float) -> Candidate:
        return lambda stage: strength * stage.aim

    stage = Stage(view.honest, -view.mean, view.honest[:0])
    return worst(view, stage, map(recipe, (0.01, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 100)))


def pull_back(view: View) -> Floats:
    """Sends μ − γ·μ, plus private noise so that the attackers do not look alike."""

    def recipe(pull: float, noise: float) -> Candidate:
        return lambda stage: stage.mean + pull * stage.aim + noise * stage.filler

    stage = Stage(view.honest, -view.mean, view.deviation * view.noise())
    grid = product((0.5, 1, 1.5, 2, 2.5, 3, 4, 6), (0.5, 1, 2))
    return worst(view, stage, (recipe(*point) for point in grid))


def against_mean(view: View) -> Floats:
    """Pulls along −μ, hidden in private noise."""
    return _hidden_in_noise(view, -view.mean)


def along_deviation(view: View) -> Floats:
    """Pulls along −σ, hidden in private noise."""
    return _hidden_in_noise(view, -view.deviation)


def towards_outlier(view: View) -> Floats:
    """Pulls towards the honest update that agrees least with μ, hidden in private noise."""
    return _hidden_in_noise(view, view.honest[np.argmin(unit(view.honest) @ view.mean)])


def tiny_norm(view: View) -> Floats:
    """Pulls as `against_mean` does, but with a tiny norm that also drags the median norm down."""
    return _hidden_in_noise(view, -view.mean, scale=1e-4)


def _hidden_in_noise(view: View, direction: Floats, scale: float = 1) -> Floats:
    """Returns the most harmful blend of `direction` with each attacker's private noise."""
    stage = Stage(view.honest, unit(direction), unit(view.noise()))
    return worst(view, stage, blends(scale))


def blends(scale: float = 1) -> Iterator[Candidate]:
    """Yields recipes that mix the aim and the filler in various proportions, at `scale` times the
    median norm."""

    def recipe(purity: float) -> Candidate:
        def blend(stage: Stage) -> Floats:
            direction = purity * stage.aim + (1 - purity**2) ** 0.5 * stage.filler
            return scale * stage.median_norm * unit(direction)

        return blend

    return map(recipe, _PURITIES)
