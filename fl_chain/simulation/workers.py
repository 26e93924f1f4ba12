"""Runs the simulated clients' training, in this process or on a Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import median_high
from typing import Any

import torch

from fl_chain.config.functions import name_of
from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.lab.poison import Poison, Poisoned, plain
from fl_chain.learning.flower import FlowerSite
from fl_chain.learning.sites import DatasetSite, Site, WholeModelSite, local_update
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import MAX_SIZE, ClientId
from fl_chain.simulation.ray_cluster import connected
from fl_chain.simulation.settings import SimulationSettings

Update = Floats | UnusableUpdate
# Trains some clients, and yields their updates in order. It takes the clients, a function that
# gives each one's model, the count of committed models, and a poison for their data.
Train = Callable[
    [Sequence[ClientId], Callable[[ClientId], Model], int, Poison | None], Iterator[Update]
]


@dataclass
class SitePool:
    """Holds every client's site, and runs each one's local training.

    `classes` is the count of classes, or None for a regression. `bound` is the hash of the first
    model that a round committed, from which watermarks' labels follow.
    """

    settings: SimulationSettings
    sites: list[Site]
    classes: int | None
    bound: bytes | None = None

    def bound_hash(self) -> bytes | None:
        return self.bound

    def __post_init__(self) -> None:
        # Counted now, as a site's protections will wrap it. A Flower client tells its count later.
        self.examples = [len(s.examples) if isinstance(s, DatasetSite) else 1 for s in self.sites]
        self._flowers = {c: s for c, s in enumerate(self.sites) if isinstance(s, FlowerSite)}

    def reported_sizes(self, honest: Sequence[ClientId]) -> list[int] | None:
        """Each client's count of examples, by what these have just reported; None if none is a
        Flower client. Any other Flower client gets the median."""
        counts = {c: self._flowers[c].examples_reported for c in honest if c in self._flowers}
        if not (known := {client: min(n, MAX_SIZE) for client, n in counts.items() if n}):
            return None
        usual = median_high(known.values())
        return [
            known.get(ClientId(client), usual) if client in self._flowers else max(count, 1)
            for client, count in enumerate(self.examples)
        ]

    def train(self, client: ClientId, model: Model, commits: int, poison: Poison | None) -> Update:
        """Returns one client's update, or the reason why it has none."""
        site = self.sites[client] if poison is None else self._poisoned(client, poison)
        try:
            return local_update(site, model, self.settings.seed, client, commits)
        except UnusableUpdate as reason:
            return reason

    def _poisoned(self, client: ClientId, poison: Poison) -> Site:
        """Returns an attacker's site with `poison` applied to its data."""
        attack, site = self.settings.attack, self.sites[client]
        if not isinstance(site, DatasetSite):
            raise InputError(f"{name_of(attack.name)} cannot reach a Flower client's data")
        if self.classes is None:
            raise InputError(f"{name_of(attack.name)} needs a classifier, and a test set")
        if len(site.examples):
            plain(site.examples.batch(torch.arange(1)))
        poison = poison if attack.samples is None else replace(poison, fraction=attack.samples)
        return replace(site, examples=Poisoned(site.examples, poison, self.classes))


@contextmanager
def workers(pool: SitePool) -> Iterator[Train]:
    """Yields the function that trains the pool's sites: here, or on Ray if the settings name a
    cluster. A site has the same seed and count of threads in both, so its update is the same."""
    settings = pool.settings
    if settings.ray is None:
        yield lambda clients, model_of, *job: (pool.train(c, model_of(c), *job) for c in clients)
        return
    if settings.leakage.budget or any(
        isinstance(s, FlowerSite | WholeModelSite) for s in pool.sites
    ):
        raise InputError("ray needs sites that keep no state: no Flower clients, no leakage.budget")
    with connected(settings.ray) as ray:
        gpus = int(settings.train.device != "cpu" and torch.cuda.is_available())
        remote = ray.remote(num_gpus=gpus, max_retries=5)(_train_remotely)
        shipped = (ray.put(pool),)  # in a tuple, so that Ray leaves it to the task to fetch

        def train(
            clients: Sequence[ClientId],
            model_of: Callable[[ClientId], Model],
            commits: int,
            poison: Poison | None,
        ) -> Iterator[Update]:
            models = {model.hash: model for model in map(model_of, clients)}
            stored = [ray.put(model.data) for model in models.values()]
            job = (commits, poison, pool.bound, torch.get_num_threads())
            return map(
                ray.get, [remote.remote(shipped, client, *stored, *job) for client in clients]
            )

        yield train


def _train_remotely(
    shipped: tuple[Any],
    client: ClientId,
    model: bytes,
    commits: int,
    poison: Poison | None,
    bound: bytes | None,
    threads: int,
) -> Update:
    """Trains one client, as a Ray task."""
    pool = _fetched(shipped[0])
    pool.bound = bound
    torch.set_num_threads(threads)
    update = pool.train(client, Model(model), commits, poison)
    return UnusableUpdate(str(update)) if isinstance(update, UnusableUpdate) else update


@lru_cache(maxsize=1)
def _fetched(reference: Any) -> SitePool:
    """Fetches the pool from Ray's object store, once for each worker."""
    import ray

    pool: SitePool = ray.get(reference)
    return pool
