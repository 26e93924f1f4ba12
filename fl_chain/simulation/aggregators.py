"""The two ways to play a round: through the protocol, and in plaintext."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from fl_chain.errors import InputError, RoundFailed, UnusableUpdate
from fl_chain.lab.defence import Context, Defence
from fl_chain.protocol.draw import draw
from fl_chain.protocol.encoding import Floats, checked_norm
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import ClientId
from fl_chain.protocol.server_step import Trajectory
from fl_chain.protocol.verdict import Notes
from fl_chain.simulation.federation import LocalFederation
from fl_chain.simulation.records import RoundRecord
from fl_chain.simulation.result import list_by
from fl_chain.simulation.settings import SimulationSettings


class Aggregator(Protocol):
    """Holds a simulation's model, and turns each round's updates into the next one."""

    trajectory: Trajectory

    @property
    def sizes(self) -> Sequence[int]:
        """Each client's size, by id."""

    def invited(self) -> list[ClientId]:
        """The clients invited to the next round, in the order of their seats."""

    def model_of(self, client: ClientId) -> Model:
        """The current model, as this client gets it."""

    def notes_on(self, clients: Sequence[ClientId]) -> Notes:
        """What the rule remembers of these clients."""

    def register(self, sizes: list[int]) -> None:
        """Sets the clients' sizes, from the next round on."""

    def play(
        self, updates: Mapping[ClientId, Floats | UnusableUpdate], context: Context
    ) -> RoundRecord:
        """Aggregates, and moves the model. Raises `RoundFailed` if it cannot."""


def about(aggregator: Aggregator, clients: Sequence[ClientId], context: Context) -> Context:
    """Adds to `context` what the rule knows of these clients, in their order, and of the model."""
    sizes, notes = [aggregator.sizes[client] for client in clients], aggregator.notes_on(clients)
    return replace(context, sizes=sizes, notes=notes, course=aggregator.trajectory.course)


class PrivateAggregator:
    """Plays each round through the whole protocol, on a `LocalFederation`."""

    def __init__(
        self, federation: LocalFederation, start: Trajectory, best: Model | None = None
    ) -> None:
        self._federation, self.trajectory = federation, start
        federation.publish(start.model, best, start.previous)
        self._status = federation.contract.status()

    @property
    def sizes(self) -> Sequence[int]:
        return self._federation.sizes

    def invited(self) -> list[ClientId]:
        return self._federation.invited(self._status)

    def model_of(self, client: ClientId) -> Model:
        return self._federation.clients[client].fetch_model(self._status)

    def notes_on(self, clients: Sequence[ClientId]) -> Notes:
        return self._federation.notes_on(clients)

    def register(self, sizes: list[int]) -> None:
        self._federation.register(sizes)

    def play(
        self, updates: Mapping[ClientId, Floats | UnusableUpdate], context: Context
    ) -> RoundRecord:
        self._federation.submit(updates)
        record = RoundRecord.of(self._federation.finish())
        self._status, before = self._federation.contract.status(), self.trajectory
        model = self.model_of(ClientId(0))
        self.trajectory = Trajectory(model, before.step, before.commits + 1, before.model)
        return record


class PlaintextAggregator:
    """Applies a rule to the updates themselves, with no shares and no chain."""

    def __init__(
        self,
        defence: Defence,
        start: Trajectory,
        settings: SimulationSettings,
        sizes: Sequence[int],
        memory: Memory,
    ) -> None:
        self._defence, self.trajectory = defence, start
        self.sizes, self.memory = sizes, memory
        self._counts = settings.clients, settings.thresholds.clients

    @property
    def _model(self) -> Model:
        return self.trajectory.model

    def invited(self) -> list[ClientId]:
        return list(
            map(ClientId, draw(*self._counts, self._model.hash, self.trajectory.commits + 1))
        )

    def model_of(self, client: ClientId) -> Model:
        return self._model

    def notes_on(self, clients: Sequence[ClientId]) -> Notes:
        return self.memory.notes_on(clients)

    def register(self, sizes: list[int]) -> None:
        self.sizes = sizes

    def play(
        self, updates: Mapping[ClientId, Floats | UnusableUpdate], context: Context
    ) -> RoundRecord:
        start, number = time.perf_counter(), self.trajectory.commits + 1
        sent, reasons = {}, {}
        for client, update in updates.items():
            try:
                if isinstance(update, UnusableUpdate):
                    raise update
                checked_norm(update)
                sent[client] = update
            except UnusableUpdate as reason:
                reasons[client] = str(reason)
        try:
            if len(sent) <= context.hostile:
                raise RoundFailed("too few clients took part")
            aggregate = self._defence(
                np.array(list(sent.values())), about(self, list(sent), context)
            )
        except RoundFailed as cause:
            raise RoundFailed(f"round {number} was aborted: {cause}{list_by(reasons)}") from None
        if aggregate.update.shape != (self._model.dimension,):
            wanted, given = self._model.dimension, aggregate.update.shape
            raise InputError(f"the rule must give {wanted} values, not shape {given}")
        self.trajectory = self.trajectory.after(aggregate.update)

        clients, fractions = list(sent), np.zeros(len(updates))
        self.memory = self.memory.after(clients, aggregate.notes)
        if aggregate.weight_fractions is not None:
            fractions[[client in sent for client in updates]] = aggregate.weight_fractions
        return RoundRecord(
            round=number,
            model_hash=self._model.hash.hex(),
            invited=list(updates),
            flagged=sorted(clients[position] for position in aggregate.flagged),
            capped=sorted(clients[position] for position in aggregate.capped),
            absent=sorted(reasons),
            reasons=reasons,
            shares=None if aggregate.weight_fractions is None else fractions.tolist(),
            filtering=aggregate.filtering,
            seconds={"filtering": time.perf_counter() - start},
        )
