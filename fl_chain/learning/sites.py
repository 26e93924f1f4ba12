"""A client's own side of training: whatever turns the committed model into an update."""

import logging
from dataclasses import dataclass
from typing import Protocol

from fl_chain.errors import FlChainError, UnusableUpdate
from fl_chain.learning.examples import Examples
from fl_chain.learning.learner import Learner
from fl_chain.learning.randomness import seeded
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model

logger = logging.getLogger(__name__)


class BudgetSpent(UnusableUpdate):
    """Raised when one more use of its data would exceed a client's privacy or leakage budget."""


class Site(Protocol):
    """Anything that can train the committed model on one client's data."""

    def train(self, model: Model, number: int) -> Floats:
        """Trains `model` and returns the update. `number` is that of the model being made, counting
        the run's committed models from 1."""


@dataclass(frozen=True)
class DatasetSite:
    """A site that trains a `Learner` on its own examples."""

    learner: Learner
    examples: Examples

    def train(self, model: Model, number: int) -> Floats:
        return self.learner.train(model, self.examples, number)


@dataclass(frozen=True)
class WholeModelSite:
    """Gives each model its frozen base, for a `site` that has no learner to hold one."""

    site: Site
    learner: Learner

    def train(self, model: Model, number: int) -> Floats:
        return self.site.train(self.learner.whole(model), number)


def local_update(site: Site, model: Model, seed: int, client: int, commits: int) -> Floats:
    """Runs one client's training under seeded randomness, and returns its update.

    The randomness depends on `commits`, the count of committed models, so an aborted round changes
    no later one. Within `randomness.secret`, as in a deployed client, it is secret and fresh for
    every call. Any failure becomes an `UnusableUpdate`, as one site's trouble must not stop the
    others.
    """
    try:
        with seeded(seed, client, commits):
            return site.train(model, commits + 1)
    except UnusableUpdate:
        raise
    except FlChainError as error:
        raise UnusableUpdate(str(error)) from error
    except Exception as error:
        logger.debug("client %d's training failed", client, exc_info=True)
        cause = " ".join(str(error).split())
        raise UnusableUpdate(f"its training raised {type(error).__name__}: {cause}") from error
