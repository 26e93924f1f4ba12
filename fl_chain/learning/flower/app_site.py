"""Runs a Flower `ClientApp` as a site, by sending it messages as Flower's runtime would."""

from typing import Any

from flwr.app import RecordDict
from flwr.common import Code, GetParametersIns, parameters_to_ndarrays

from fl_chain.errors import UnusableUpdate
from fl_chain.learning.flower.arrays import Arrays, numbered
from fl_chain.learning.flower.records import arrays_in, compat, message_to
from fl_chain.learning.flower.server import Server
from fl_chain.learning.flower.site import Evaluation, FlowerSite, Node


def has_client_fn(app: Any) -> bool:
    """Whether a `ClientApp` was made from a `client_fn`, and so has no `@app.train`."""
    return app._call is not None


class AppSite(FlowerSite):
    """A site whose `ClientApp` has `@app.train` and `@app.evaluate` functions."""

    def __init__(self, node: Node, app: Any, server: Server) -> None:
        super().__init__(node, node.context())
        self._app, self._server = app, server

    def first_arrays(self) -> Arrays | None:
        return self._server.first_arrays

    def _fit(self, arrays: Arrays, number: int) -> tuple[Arrays, int | None]:
        if (reply := self._ask("train", arrays, number)) is None:
            raise UnusableUpdate("the ServerApp's strategy has no message for it in this round")
        return self._trained(reply)

    def _evaluate(self, arrays: Arrays, number: int) -> Evaluation | None:
        try:
            reply = self._ask("evaluate", arrays, number)
        except ValueError as error:
            if str(error) == "No evaluate function registered with name 'default'":
                return None
            raise
        return None if reply is None else self._evaluated(reply)

    def _trained(self, reply: RecordDict) -> tuple[Arrays, int | None]:
        if len(records := list(reply.array_records.values())) != 1:
            raise UnusableUpdate(f"its reply must hold one ArrayRecord, not {len(records)}")
        return arrays_in(records[0]), self._metrics(reply)[0]

    def _evaluated(self, reply: RecordDict) -> Evaluation | None:
        examples, metrics = self._metrics(reply)
        if examples is None:
            raise UnusableUpdate(f"its reply has no metric {self._server.examples_key}")
        return Evaluation(examples, metrics, reply)

    def _metrics(self, reply: RecordDict) -> tuple[int | None, dict[str, Any]]:
        """Splits a reply's metrics into its count of examples and the rest."""
        metrics = {k: v for record in reply.metric_records.values() for k, v in record.items()}
        examples = metrics.pop(self._server.examples_key, None)
        return None if examples is None else int(examples), metrics

    def _ask(self, kind: str, arrays: Arrays, number: int) -> RecordDict | None:
        """Sends what the server has for this client, if anything, and returns the reply."""
        instruction = self._server.instruction(kind, self.node.id, number, arrays)
        return None if instruction is None else self._send(*instruction, number)

    def _send(self, kind: str, content: RecordDict, number: int) -> RecordDict:
        reply = self._app(message_to(self.node.id, kind, number, content), self.context)
        if not hasattr(reply, "has_error"):
            raise UnusableUpdate(f"its {kind} must return a Message, not {type(reply).__name__}")
        if reply.has_error():
            raise UnusableUpdate(f"its {kind} replied with an error: {reply.error.reason}")
        return reply.content


class ClientFnSite(AppSite):
    """A site whose `ClientApp` has a `client_fn`. Flower makes a new client for every message."""

    def first_arrays(self) -> Arrays:
        if self._server.first_arrays is not None:
            return self._server.first_arrays
        content = compat.getparametersins_to_recorddict(GetParametersIns({}))
        reply = self._send("get_parameters", content, 0)
        result = compat.recorddict_to_getparametersres(reply, True)
        return numbered(parameters_to_ndarrays(result.parameters))

    def _trained(self, reply: RecordDict) -> tuple[Arrays, int]:
        result = _succeeded(compat.recorddict_to_fitres(reply, True))
        return numbered(parameters_to_ndarrays(result.parameters)), result.num_examples

    def _evaluated(self, reply: RecordDict) -> Evaluation | None:
        result = compat.recorddict_to_evaluateres(reply)
        if result.status.code == Code.EVALUATE_NOT_IMPLEMENTED:
            return None
        metrics = {**_succeeded(result).metrics, "loss": result.loss}
        return Evaluation(result.num_examples, metrics, result)


def _succeeded(result: Any) -> Any:
    if result.status.code != Code.OK:
        raise UnusableUpdate(f"it replied {result.status.code.name}: {result.status.message}")
    return result
