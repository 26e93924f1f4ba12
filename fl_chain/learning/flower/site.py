"""What every kind of Flower client has in common as a site."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fl_chain.errors import SetupError, UnusableUpdate
from fl_chain.learning.flower.arrays import Arrays, Names, arrays_of, update_of
from fl_chain.learning.flower.state import StateFolder
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model

Config = Mapping[str, Any]


def turn_telemetry_off() -> None:
    """Stops flwr and flwr-datasets from reporting their use. They read this as they load."""
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")


def require_flwr() -> None:
    if find_spec("flwr") is None:
        raise SetupError("a Flower client needs flwr: install the extra `flower`")


def fit_config(number: int, config: Config) -> dict[str, Any]:
    """The `config` of a `NumPyClient`'s `fit` and `evaluate`, where no `ServerApp` gives one."""
    return {"server_round": number, "current_round": number, **config}


@dataclass(frozen=True)
class Node:
    """A client's place among `count` clients, and the configurations that its context holds."""

    id: int
    count: int
    run_config: Config
    own_config: Config

    def context(self) -> Any:
        """Makes a Flower `Context` with an empty state."""
        require_flwr()
        from flwr.app import Context, RecordDict

        place = {"partition-id": self.id, "num-partitions": self.count, **self.own_config}
        return Context(0, self.id, place, RecordDict(), dict(self.run_config))


@dataclass(frozen=True)
class Evaluation:
    """One client's figures for a model. `reply` is its message's content, if it sent one."""

    examples: int
    metrics: Config
    reply: Any = None


class FlowerSite(ABC):
    """A site that trains and tests through a Flower client.

    `names` is set once the first model is known. `examples_reported` is the count of examples that
    the client reported with its last training.
    """

    def __init__(self, node: Node, context: Any = None) -> None:
        self.node, self.context = node, context
        self.names: Names = {}
        self.examples_reported: int | None = None
        self._stored: StateFolder | None = None

    def train(self, model: Model, number: int) -> Floats:
        with self._storing_state(number):
            returned, self.examples_reported = self._fit(arrays_of(model, self.names), number)
        if self.examples_reported == 0:
            raise UnusableUpdate("its data is empty: fit reported 0 examples")
        return update_of(model, self.names, returned)

    def test(self, model: Model, number: int) -> Evaluation | None:
        """Has the client evaluate the model of round `number`. None if it does not evaluate."""
        with self._storing_state(number):
            return self._evaluate(arrays_of(model, self.names), number)

    def keep_state(self, folder: Path, last_round: int | None) -> None:
        """Stores `context.state` in `folder` from now on, and takes up what is there: the state
        after `last_round`, or for None the newest."""
        if self.context is not None:
            self._stored = StateFolder(folder)
            if (state := self._stored.load(last_round)) is not None:
                self._restore(state)

    @abstractmethod
    def first_arrays(self) -> Arrays | None:
        """The arrays that the Flower code would start from. None if it has no way to give any."""

    @abstractmethod
    def _fit(self, arrays: Arrays, number: int) -> tuple[Arrays, int | None]:
        """Returns the trained arrays and the count of examples."""

    @abstractmethod
    def _evaluate(self, arrays: Arrays, number: int) -> Evaluation | None: ...

    def _restore(self, state: Any) -> None:
        self.context.state = state

    @contextmanager
    def _storing_state(self, number: int) -> Iterator[None]:
        try:
            yield
        finally:
            if self._stored:
                self._stored.save(self.context.state, number)
