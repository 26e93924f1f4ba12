"""The two ways to play a round: through the protocol, and in plaintext."""

import time
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fl_chain.errors import InputError, RoundFailed, UnusableUpdate
from fl_chain.lab.defence import Context, Defence
from fl_chain.protocol.encoding import Floats, checked_norm
from fl_chain.protocol.model import Model
from fl_chain.simulation.federation import LocalFederation
from fl_chain.simulation.records import RoundRecord
from fl_chain.simulation.result import list_by


class Arena(Protocol):
    def model_of(self, client: int) -> Model:
        """The current model, as this client gets it."""

    def play(self, updates: Sequence[Floats | UnusableUpdate], context: Context) -> RoundRecord:
        """Aggregates, and moves the model. Raises `RoundFailed` if it cannot."""


class PrivateArena:
    def __init__(self, federation: LocalFederation, model: Model) -> None:
        self._federation = federation
        federation.publish(model)

    def model_of(self, client: int) -> Model:
        return self._federation.clients[client].fetch_model()

    def play(self, updates: Sequence[Floats | UnusableUpdate], context: Context) -> RoundRecord:
        self._federation.submit(updates)
        return RoundRecord.of(self._federation.finish())


class PlaintextArena:
    def __init__(self, defence: Defence, model: Model, played: int) -> None:
        self._defence, self._model, self._round = defence, model, played

    def model_of(self, client: int) -> Model:
        return self._model

    def play(self, updates: Sequence[Floats | UnusableUpdate], context: Context) -> RoundRecord:
        start = time.perf_counter()
        self._round += 1
        sent, reasons = {}, {}
        for client, update in enumerate(updates):
            try:
                if isinstance(update, UnusableUpdate):
                    raise update
                checked_norm(update)
                sent[client] = update
            except UnusableUpdate as excuse:
                reasons[client] = str(excuse)
        try:
            if len(sent) <= context.hostile:
                raise RoundFailed("too few clients took part")
            aggregate = self._defence(np.array(list(sent.values())), context)
        except RoundFailed as cause:
            raise RoundFailed(
                f"round {self._round} was aborted: {cause}{list_by(reasons)}"
            ) from None
        if aggregate.update.shape != (self._model.dimension,):
            wanted, given = self._model.dimension, aggregate.update.shape
            raise InputError(f"the rule must give {wanted} values, not shape {given}")
        self._model = self._model.moved_by(aggregate.update)

        clients, shares = list(sent), np.zeros(len(updates))
        if aggregate.shares is not None:
            shares[clients] = aggregate.shares
        return RoundRecord(
            round=self._round,
            model_hash=self._model.hash.hex(),
            flagged=[clients[position] for position in aggregate.flagged],
            absent=sorted(reasons),
            reasons=reasons,
            shares=None if aggregate.shares is None else shares.tolist(),
            filtering=aggregate.filtering,
            seconds={"filtering": time.perf_counter() - start},
        )
