"""The clients' sites, and where their training runs: in this process, or on a Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from fl_chain.config.functions import name_of
from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.lab.poison import Poison, Poisoned, plain
from fl_chain.learning.flower import FlowerSite
from fl_chain.learning.sites import DatasetSite, Site, local_update
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import ClientId
from fl_chain.simulation.ray_cluster import connected
from fl_chain.simulation.settings import SimulationSettings

Update = Floats | UnusableUpdate
# Some clients' updates, in their order: of the model that each is given, after so many commits.
Train = Callable[
    [Sequence[ClientId], Callable[[ClientId], Model], int, Poison | None], Iterator[Update]
]


@dataclass
class SitePool:
    """`bound` is the hash of the first model that a round committed: watermarks' labels follow from
    it. `classes` is None for a regression."""

    settings: SimulationSettings
    sites: list[Site]
    classes: int | None
    bound: bytes | None = None

    def bound_hash(self) -> bytes | None:
        return self.bound

    def train(self, client: ClientId, model: Model, commits: int, poison: Poison | None) -> Update:
        site = self.sites[client] if poison is None else self._poisoned(client, poison)
        try:
            return local_update(site, model, self.settings.seed, client, commits)
        except UnusableUpdate as reason:
            return reason

    def _poisoned(self, client: ClientId, poison: Poison) -> Site:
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
    """Wherever a site trains, it has the same seed and the same count of threads."""
    settings = pool.settings
    if settings.ray is None:
        yield lambda clients, model_of, *job: (pool.train(c, model_of(c), *job) for c in clients)
        return
    if settings.leakage.budget or any(isinstance(site, FlowerSite) for site in pool.sites):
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
    pool = _fetched(shipped[0])
    pool.bound = bound
    torch.set_num_threads(threads)
    update = pool.train(client, Model(model), commits, poison)
    return UnusableUpdate(str(update)) if isinstance(update, UnusableUpdate) else update


@lru_cache(maxsize=1)
def _fetched(reference: Any) -> SitePool:
    """Once for each worker."""
    import ray

    pool: SitePool = ray.get(reference)
    return pool
