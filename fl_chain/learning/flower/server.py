"""Says what a `ClientApp` is sent in each round: by its `ServerApp`'s strategy, or by default.

The edges aggregate, so a strategy only gives the first arrays, the messages and the scores. Every
party runs its own copy.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from flwr import server as older
from flwr.app import ConfigRecord, RecordDict
from flwr.common import EvaluateIns, FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.serverapp import strategy as strategies

from fl_chain.errors import FlChainError, InputError
from fl_chain.learning.flower.arrays import Arrays, numbered
from fl_chain.learning.flower.records import arrays_in, compat, record_of
from fl_chain.learning.flower.site import Config, Evaluation, Node, fit_config
from fl_chain.learning.randomness import agreed, seeded

# A message's type and content.
Instruction = tuple[str, RecordDict]


class Server:
    """Stands in for a `ServerApp` where there is none, and sends what Flower's `FedAvg` would."""

    first_arrays: Arrays | None = None
    rounds: int | None = None
    examples_key = "num-examples"

    def __init__(self, config: Config, for_client_fn: bool) -> None:
        self._config, self.for_client_fn = config, for_client_fn
        self.notes: list[str] = []

    def instruction(self, kind: str, node: int, number: int, arrays: Arrays) -> Instruction | None:
        """What a client is sent to `train` or `evaluate` in round `number`; None for nothing."""
        if self.for_client_fn:
            ins = FitIns if kind == "train" else EvaluateIns
            return kind, _content_of(ins(_parameters(arrays), fit_config(number, self._config)))
        config = ConfigRecord({**self._config, "server-round": number})
        return kind, RecordDict({"arrays": record_of(arrays), "config": config})

    def combine(self, evaluations: Sequence[Evaluation]) -> Config | None:
        """The clients' metrics as the app's own function combines them; None if it has none."""
        return None

    def evaluate(self, number: int, arrays: Arrays) -> Config | None:
        """The metrics of the app's `evaluate_fn`, on the server's data; None if it has none."""
        return None


class _StrategyServer(Server):
    """Asks a strategy for each round's messages, once and in order, as it may keep state."""

    def __init__(self, strategy: Any, base: Any, step: str, config: Config, seed: int) -> None:
        """`base` is the `FedAvg` of the strategy's API, which calls training `step`."""
        super().__init__(config, step == "fit")
        name = type(strategy).__name__
        if not isinstance(strategy, base):
            raise InputError(
                f"the ServerApp's strategy {name} is no kind of FedAvg, and the edges aggregate in "
                "its place, so what it does would be lost: use FedAvg"
            )
        self._strategy: Any = strategy
        self._seed = seed
        self._latest: dict[str, tuple[int, Arrays, dict[int, Instruction]]] = {}
        aggregate = f"aggregate_{step}"
        if getattr(type(strategy), aggregate) is not getattr(base, aggregate):
            self.notes.append(
                f"{name}.{aggregate} is not run: the settings rule and server.* take its place"
            )
        if (fraction := getattr(strategy, f"fraction_{step}")) != 1:
            self.notes.append(
                f"the strategy's fraction_{step}={fraction} is not used: set invited, to draw "
                "fewer clients"
            )
        # The chain draws the clients, so the strategy must address all, and wait for none.
        setattr(strategy, f"fraction_{step}", 1.0)
        self._strategy.fraction_evaluate = float(self._strategy.fraction_evaluate > 0)
        nodes = "clients" if self.for_client_fn else "nodes"
        for least in (step, "evaluate", "available"):
            setattr(strategy, f"min_{least}_{nodes}", 0)

    def instruction(self, kind: str, node: int, number: int, arrays: Arrays) -> Instruction | None:
        last, sent, instructions = self._latest.get(kind, (0, {}, {}))
        if last != number or not _same(sent, arrays):
            # A client that joins late, or a resumed run, first catches up on the rounds it missed.
            for round_ in range(min(last + 1, number), number + 1):
                with seeded(self._seed, round_), _quiet():
                    instructions = self._configure(kind, round_, arrays)
            self._latest[kind] = number, arrays, instructions
        return copy.deepcopy(instructions.get(node))

    def _configure(self, kind: str, number: int, arrays: Arrays) -> dict[int, Instruction]:
        raise NotImplementedError


class _MessageServer(_StrategyServer):
    """A `ServerApp` with an `@app.main`, given the arguments that it passed to `strategy.start`."""

    def __init__(self, start: dict[str, Any], config: Config, seed: int) -> None:
        super().__init__(start["self"], strategies.FedAvg, "train", config, seed)
        self.first_arrays, self.rounds = arrays_in(start["initial_arrays"]), start["num_rounds"]
        self.examples_key = self._strategy.weighted_by_key
        self._grid, self._evaluate_fn = start["grid"], start["evaluate_fn"]
        self._configs = {k: start[f"{k}_config"] or ConfigRecord() for k in ("train", "evaluate")}

    def _configure(self, kind: str, number: int, arrays: Arrays) -> dict[int, Instruction]:
        configure = getattr(self._strategy, f"configure_{kind}")
        messages = configure(number, record_of(arrays), self._configs[kind], self._grid)
        return {m.metadata.dst_node_id: (m.metadata.message_type, m.content) for m in messages}

    def combine(self, evaluations: Sequence[Evaluation]) -> Config | None:
        combine = self._strategy.evaluate_metrics_aggr_fn
        if combine is strategies.strategy_utils.aggregate_metricrecords:
            return None
        return dict(combine([each.reply for each in evaluations], self.examples_key))

    def evaluate(self, number: int, arrays: Arrays) -> Config | None:
        metrics = self._evaluate_fn and self._evaluate_fn(number, record_of(arrays))
        return None if metrics is None else dict(metrics)


class _ServerFnServer(_StrategyServer):
    """A `ServerApp` with a `server_fn`, given the components that it returned."""

    def __init__(self, parts: Any, nodes: Sequence[int], config: Config, seed: int) -> None:
        strategy = parts.server.strategy if parts.server else parts.strategy
        base = older.strategy.FedAvg
        super().__init__(strategy or base(), base, "fit", config, seed)
        self.rounds = (parts.config or older.ServerConfig()).num_rounds
        self._clients = older.SimpleClientManager()
        for node in nodes:
            self._clients.register(SimpleNamespace(cid=str(node), node_id=node))
        if (first := self._strategy.initialize_parameters(self._clients)) is not None:
            self.first_arrays = numbered(parameters_to_ndarrays(first))

    def _configure(self, kind: str, number: int, arrays: Arrays) -> dict[int, Instruction]:
        configure = getattr(
            self._strategy, "configure_fit" if kind == "train" else f"configure_{kind}"
        )
        pairs = configure(number, _parameters(arrays), self._clients)
        return {client.node_id: (kind, _content_of(ins)) for client, ins in pairs}

    def combine(self, evaluations: Sequence[Evaluation]) -> Config | None:
        if (combine := self._strategy.evaluate_metrics_aggregation_fn) is None:
            return None
        pairs = [(each.examples, each.reply.metrics) for each in evaluations]
        losses = [(each.examples, each.reply.loss) for each in evaluations]
        return {**combine(pairs), "loss": older.strategy.aggregate.weighted_loss_avg(losses)}

    def evaluate(self, number: int, arrays: Arrays) -> Config | None:
        result = self._strategy.evaluate(number, _parameters(arrays))
        return None if result is None else {**result[1], "loss": result[0]}


def server_of(app: Any, nodes: Sequence[int], config: Config, seed: int) -> Server:
    """Runs a `ServerApp` up to where its rounds would begin, with the randomness that all parties
    share, and returns what it has set up."""
    context = Node(0, len(nodes), config, {}).context()
    context.node_config = {}
    try:
        with seeded(seed), agreed(seed), _quiet():
            if app._main:
                return _MessageServer(_start_of(app, _Grid(nodes), context), config, seed)
            if app._server_fn:
                return _ServerFnServer(app._server_fn(context), nodes, config, seed)
            parts = older.ServerAppComponents(app._server, app._config, app._strategy)
            return _ServerFnServer(parts, nodes, config, seed)
    except FlChainError:
        raise
    except Exception as error:
        raise InputError(f"the ServerApp raised {type(error).__name__}: {error}") from error


class _Started(BaseException):
    """Carries the arguments of `strategy.start` out of a `ServerApp`, past its own handlers."""


def _start_of(app: Callable[..., None], grid: "_Grid", context: Any) -> dict[str, Any]:
    """Runs a `ServerApp` until it calls `strategy.start`, and returns that call's arguments."""
    start = strategies.Strategy.start

    def stop(*arguments: Any, **keywords: Any) -> NoReturn:
        call = inspect.signature(start).bind(*arguments, **keywords)
        call.apply_defaults()
        raise _Started(call.arguments)

    strategies.Strategy.start = stop
    try:
        app(grid, context)
    except _Started as started:
        return dict(started.args[0])
    finally:
        strategies.Strategy.start = start
    raise InputError("the ServerApp never calls strategy.start, so it has no model to train")


class _Grid:
    """Tells a `ServerApp` which clients there are, and carries no messages."""

    run = SimpleNamespace(run_id=0)

    def __init__(self, nodes: Sequence[int]) -> None:
        self._nodes = nodes

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def send_and_receive(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            "the ServerApp sends messages itself, but no server here sees a client's reply: leave "
            "the rounds to the start method of Flower's FedAvg"
        )

    push_messages = pull_messages = create_message = send_and_receive


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides a strategy's lines on how it samples clients, which are not true here."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _parameters(arrays: Arrays) -> Any:
    return ndarrays_to_parameters(list(arrays.values()))


def _content_of(ins: FitIns | EvaluateIns) -> RecordDict:
    is_fit = isinstance(ins, FitIns)
    return (compat.fitins_to_recorddict if is_fit else compat.evaluateins_to_recorddict)(ins, True)


def _same(one: Arrays, other: Arrays) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[k], other[k]) for k in one)
