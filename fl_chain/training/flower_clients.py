"""A workload's Flower clients: loads them, and gives their first model and their scores."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fl_chain.config.functions import load_function
from fl_chain.config.recipe import Recipe
from fl_chain.config.settings import Settings
from fl_chain.errors import InputError
from fl_chain.learning import flower
from fl_chain.learning.randomness import seeded
from fl_chain.learning.scores import Scores
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import ClientId


def load_flower_clients(settings: Settings, only: ClientId | None = None) -> list[Any]:
    """Makes every client that `flower.client` names, or `only` one."""
    client_fn = load_function("flower.client", settings.flower.client or "", ())
    clients = []
    for id_ in range(settings.clients) if only is None else [only]:
        with seeded(settings.seed, id_):
            clients.append(
                flower.make_client(client_fn, id_, settings.clients, settings.flower.config)
            )
    return clients


class FlowerClients:
    """The Flower clients among a workload's clients. `sites` has them by their places."""

    def __init__(self, sites: dict[int, flower.FlowerSite], names: list[str]) -> None:
        self.sites, self._names = sites, names
        self.notes: list[str] = []

    @classmethod
    def among(
        cls, given: Sequence[Any], settings: Settings, recipe: Recipe
    ) -> "FlowerClients | None":
        names: list[str] = []
        sites = {
            index: flower.FlowerSite(client, names, settings.flower.config)
            for index, client in enumerate(map(flower.numpy_client, given))
            if client is not None
        }
        if sites and (setting := recipe.round_setting or (recipe.step and "train.step")):
            raise InputError(
                f"{setting} cannot reach a Flower client, which trains in its own way: apply it in "
                "its fit, and pass it what it needs under flower.config"
            )
        return cls(sites, names) if sites else None

    def first_model(self) -> Model:
        model, self._names[:] = flower.first_model(next(iter(self.sites.values())).client)
        return model

    def adopt(self, module: nn.Module) -> None:
        self._names[:] = flower.names_in(module, next(iter(self.sites.values())).client)

    def scores(self, model: Model, number: int) -> Scores:
        return flower.mean_scores(list(self.sites.values()), model, number)

    def result(self, model: Model) -> Any:
        return flower.arrays_of(model, self._names)

    def fingerprints(self) -> dict[str, str]:
        return {}
