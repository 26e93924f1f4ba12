"""What the hostile clients know and can do in one round."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fl_chain.errors import RoundFailed
from fl_chain.lab.defence import Context, Defence
from fl_chain.protocol.encoding import UNIT, Floats

if TYPE_CHECKING:  # names are checked against the attacks before torch is loaded
    from fl_chain.lab.poison import Poison


@dataclass(frozen=True)
class View:
    """Everything that an attack gets in one round. The attackers act as one, and may read every
    honest update: more than the protocol lets any real attacker see.

    `known` holds the honest updates, `count` is the number of attackers, and `model` is the
    committed model's vector. `train(poison)` returns each attacker's update from training on its
    own data, poisoned or, with None, as it is. `context` is for the honest rows and then the
    attackers'. This is round `round` of `rounds`.
    """

    known: Floats
    count: int
    model: Floats
    train: Callable[[Poison | None], Floats]
    defence: Defence
    context: Context
    rng: np.random.Generator
    round: int = 1
    rounds: int = 1

    @property
    def honest(self) -> Floats:
        """The updates that honest clients send, a row each."""
        if len(self.known) == 0:
            raise RoundFailed("no honest client has a usable update for this attack to read")
        return self.known

    @cached_property
    def mean(self) -> Floats:
        return np.asarray(self.honest.mean(axis=0))

    @cached_property
    def deviation(self) -> Floats:
        return np.asarray(self.honest.std(axis=0))

    @cached_property
    def last_step(self) -> Floats:
        """The direction of the model's last step, of length 1; zero before the first."""
        direction = self.context.course.direction
        return np.zeros(self.model.size) if direction is None else direction / UNIT

    def noise(self) -> Floats:
        """Draws standard normal values, a row for each attacker."""
        return self.rng.standard_normal((self.count, self.model.size))

    def copies(self, update: Floats) -> Floats:
        """Repeats one update, a row for each attacker."""
        return np.tile(update, (self.count, 1))


# An attack returns one update for each attacker, or None if they stay away.
Attack = Callable[[View], Floats | None]
