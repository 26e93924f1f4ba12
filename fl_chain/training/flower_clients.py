"""A workload's Flower clients: loads them, and gives their first model and their scores."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from fl_chain.config.functions import is_reference, load_function
from fl_chain.config.recipe import Recipe
from fl_chain.config.settings import Settings, TrainSettings
from fl_chain.errors import FlChainError, InputError
from fl_chain.learning.flower import arrays
from fl_chain.learning.flower.evaluation import numbers_in, weighted_means
from fl_chain.learning.flower.folder import AppFolder, is_a
from fl_chain.learning.flower.numpy_site import NumPySite, numpy_client
from fl_chain.learning.flower.site import Config, FlowerSite, Node, require_flwr, turn_telemetry_off
from fl_chain.learning.randomness import agreed, seeded
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import ClientId
from fl_chain.scores import Evaluation, Scores, own_scores

if TYPE_CHECKING:
    from fl_chain.learning.flower.server import Server

logger = logging.getLogger(__name__)

_OF_OUR_TRAINING = ("optimiser", "rate", "momentum", "weight_decay", "batch", "epochs", "steps")


@dataclass(frozen=True)
class _Loaded:
    """A client that `flower.client` names, and the server of its app's folder if it has one."""

    site: FlowerSite
    server: "Server | None" = None


def load_flower_clients(settings: Settings, only: ClientId | None = None) -> list[Any]:
    """Makes every client that `flower.client` names, or `only` one."""
    turn_telemetry_off()
    named, ids = settings.flower.client or "", range(settings.clients) if only is None else [only]
    if isinstance(named, str) and not is_reference(named):
        return _load_folder(AppFolder.read(Path(named), settings.flower.config), settings, ids)
    client = load_function("flower.client", named, ())
    nodes = [_node(settings, id_, settings.flower.config) for id_ in ids]
    if is_a(client, "ClientApp"):
        return [_Loaded(_app_site(client, node, None)) for node in nodes]
    if is_a(client, "ServerApp") or not callable(client):
        raise InputError(
            "flower.client must be a Flower app's folder, a ClientApp or a client_fn, not "
            f"{type(client).__name__}"
        )
    return [_Loaded(NumPySite.made_by(client, node, settings.seed)) for node in nodes]


@dataclass
class FlowerClients:
    """The Flower clients among a workload's clients. `sites` has them by their places, and `server`
    is their `ServerApp`, if they have one. `warnings` name the wishes that have no effect."""

    sites: dict[int, FlowerSite]
    server: "Server | None"
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def among(cls, given: Sequence[Any], settings: Settings, recipe: Recipe) -> Self | None:
        """Finds the Flower clients among datasets. None if there are none."""
        found = {i: c for i, one in enumerate(given) if (c := _as_loaded(one, i, settings))}
        if not found:
            return None
        if setting := recipe.round_setting or (recipe.step and "train.step"):
            raise InputError(
                f"{setting} cannot reach a Flower client, which trains in its own way: apply it in "
                "its fit, and pass it what it needs under flower.config"
            )
        server = next(iter(found.values())).server
        sites = {place: client.site for place, client in found.items()}
        return cls(sites, server, _idle_wishes(settings, server, len(found) == len(given)))

    @property
    def rounds(self) -> int | None:
        """The count of rounds that the `ServerApp` asks for."""
        return self.server.rounds if self.server else None

    def first_model(self) -> Model:
        """Makes the first model from the `ServerApp`'s arrays, or else from the first client's."""
        if (first := self._first.first_arrays()) is None:
            raise InputError(
                "a ClientApp has no first model of its own: set flower.client to the app's folder, "
                "whose ServerApp makes it, or give the model too"
            )
        if not first and self.server and self.server.first_arrays is not None:
            raise InputError("the ServerApp starts with no arrays, so there is no model to train")
        if not first:
            raise InputError("the first Flower client has no get_parameters: give the model too")
        model, names = arrays.first_model(first)
        self._name(names)
        return model

    def adopt(self, module: nn.Module) -> None:
        """Has the clients train the tensors of `module`, which is the first model."""
        first = self._first.first_arrays()
        self._name(arrays.names_in(module, None if first is None else list(first)))
        if self.server and self.server.first_arrays:
            self.warnings.append(
                "the first model is that of the setting model, not the ServerApp's"
            )

    def keep_state(self, folder: Path, last_round: int | None = None) -> None:
        """Keeps each client's `context.state` in `folder`. See `FlowerSite.keep_state`."""
        for site in self.sites.values():
            site.keep_state(folder / f"flower-{site.node.id}", last_round)

    def scores(self, model: Model, number: int, centrally: bool = True) -> Scores:
        """Scores a model by the clients' `evaluate` and, if `centrally`, by the `ServerApp`'s
        `evaluate_fn`. Whichever fails is logged, counted and left out."""
        failures: dict[str, str] = {}
        evaluations = []
        for site in self.sites.values():
            with _noting_failure(f"client {site.node.id}", failures):
                if (evaluation := site.test(model, number)) and evaluation.examples > 0:
                    evaluations.append(evaluation)
        figures: dict[str, float] = {}
        with _noting_failure("the ServerApp's aggregation of metrics", failures):
            own = self.server.combine(evaluations) if self.server and evaluations else None
            figures = weighted_means(evaluations) if own is None else numbers_in(own)
        if self.server and centrally:
            with _noting_failure("the ServerApp", failures):
                given = self.server.evaluate(number, arrays.arrays_of(model, self._first.names))
                central = given or {}
                figures = {f"clients_{k}" if k in central else k: v for k, v in figures.items()}
                figures = numbers_in(central) | figures
        for cause in dict.fromkeys(failures.values()):
            who = ", ".join(party for party, its in failures.items() if its == cause)
            logger.warning("model %d: evaluate failed for %s: %s", number, who, cause)
        failed = {"evaluate_failures": len(failures)} if failures else {}
        return own_scores(figures | failed, "Flower's evaluate")

    def evaluation(self, index: int, model: Model, number: int) -> Evaluation:
        """One client's own figures for a model, by its `evaluate`."""
        if (found := self.sites[index].test(model, number)) is None or found.examples <= 0:
            raise InputError("its Flower client evaluates nothing")
        scores = own_scores(numbers_in(found.metrics), "Flower's evaluate")
        return Evaluation(scores, found.examples)

    def result(self, model: Model) -> Any:
        """The model as Flower passes it: arrays by their names, or a list if they have none."""
        passed = arrays.arrays_of(model, self._first.names)
        return list(passed.values()) if arrays.is_numbered(passed) else passed

    def fingerprints(self) -> dict[str, str]:
        """A hash of the run configuration in an app's folder, which no setting records."""
        if self.server is None:
            return {}
        config = json.dumps(self._first.node.run_config, sort_keys=True, default=str)
        return {"Flower run configuration": hashlib.sha256(config.encode()).hexdigest()}

    @property
    def _first(self) -> FlowerSite:
        return next(iter(self.sites.values()))

    def _name(self, names: arrays.Names) -> None:
        for site in self.sites.values():
            site.names = names


def _load_folder(folder: AppFolder, settings: Settings, ids: Sequence[int]) -> list[_Loaded]:
    require_flwr()
    from fl_chain.learning.flower.server import server_of

    with seeded(settings.seed):
        app, server = folder.load("ClientApp"), None
        with agreed(settings.seed):
            server_app = folder.load("ServerApp")
    if server_app is not None:
        everyone = sorted({*range(settings.clients), *ids})
        server = server_of(server_app, everyone, folder.config, settings.seed)
    nodes = (_node(settings, id_, folder.config) for id_ in ids)
    return [_Loaded(_app_site(app, node, server), server) for node in nodes]


def _as_loaded(client: Any, id_: int, settings: Settings) -> _Loaded | None:
    """Wraps a `ClientApp` or a `NumPyClient`. None for anything else, such as a dataset."""
    if isinstance(client, _Loaded):
        return client
    node = _node(settings, id_, settings.flower.config)
    if is_a(client, "ClientApp"):
        return _Loaded(_app_site(client, node, None))
    made = numpy_client(client)
    return None if made is None else _Loaded(NumPySite(node, lambda: made))


def _app_site(app: Any, node: Node, server: "Server | None") -> FlowerSite:
    from fl_chain.learning.flower.app_site import AppSite, ClientFnSite, has_client_fn
    from fl_chain.learning.flower.server import Server

    server = server or Server(node.run_config, has_client_fn(app))
    if server.for_client_fn != has_client_fn(app):
        raise InputError(
            "the ClientApp and the ServerApp use different APIs of Flower: a client_fn goes with a "
            "server_fn, and @app.train with @app.main"
        )
    return (ClientFnSite if server.for_client_fn else AppSite)(node, app, server)


def _node(settings: Settings, id_: int, run_config: Config) -> Node:
    return Node(id_, settings.clients, run_config, settings.flower.node)


def _idle_wishes(settings: Settings, server: "Server | None", are_all: bool) -> list[str]:
    """Says which of the user's wishes have no effect. `are_all` if no client has a dataset."""
    notes = list(server.notes) if server else []
    if server and "rounds" in settings.model_fields_set and server.rounds != settings.rounds:
        notes.append(f"rounds={settings.rounds} replaces the ServerApp's {server.rounds} rounds")
    usual = TrainSettings()
    idle = [
        f"train.{n}" for n in _OF_OUR_TRAINING if getattr(settings.train, n) != getattr(usual, n)
    ]
    if settings.flower.client:
        idle += [f"data.{n}" for n in ("source", "test") if n in settings.data.model_fields_set]
    if idle and are_all:
        notes.append(f"Flower clients do not get {', '.join(idle)}: use flower.config.NAME")
    return notes


@contextmanager
def _noting_failure(party: str, failures: dict[str, str]) -> Iterator[None]:
    """Catches what a party's own code raises, as the others' figures still stand."""
    try:
        yield
    except Exception as error:
        logger.debug("evaluate failed for %s", party, exc_info=True)
        kind = "" if isinstance(error, FlChainError) else f"{type(error).__name__}: "
        failures[party] = kind + " ".join(str(error).split())
