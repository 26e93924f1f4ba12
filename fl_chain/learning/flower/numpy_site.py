"""Runs a Flower `NumPyClient` as a site. The one object serves every round."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from fl_chain.config.functions import takes
from fl_chain.errors import InputError
from fl_chain.learning.flower.arrays import Arrays, numbered
from fl_chain.learning.flower.site import Evaluation, FlowerSite, Node, fit_config
from fl_chain.learning.randomness import seeded


def numpy_client(client: Any) -> Any | None:
    """Returns `client` if it is a `NumPyClient`, or the one that `to_client()` made it from, or
    else None."""
    client = getattr(client, "numpy_client", client)
    return client if hasattr(client, "fit") and hasattr(client, "get_parameters") else None


class NumPySite(FlowerSite):
    """A site that calls `fit` and `evaluate` of the client that `make` gives."""

    def __init__(self, node: Node, make: Callable[[], Any], context: Any = None) -> None:
        super().__init__(node, context)
        self._make, self.client = make, make()

    @classmethod
    def made_by(cls, client_fn: Callable[..., Any], node: Node, seed: int) -> Self:
        """Calls a `client_fn` as Flower does: with a `Context`, or with the client's id as text."""
        parameters = inspect.signature(client_fn).parameters
        context = node.context() if any(map(_is_context, parameters.values())) else None
        if "context" in parameters and takes(client_fn, context=context):
            call = partial(client_fn, context=context)
        else:
            call = partial(client_fn, context or str(node.id))
        if not takes(call):
            raise InputError("a client_fn in flower.client must take one argument, the context")

        def make() -> Any:
            with seeded(seed, node.id):
                made = call()
            if (client := numpy_client(made)) is None:
                raise InputError(
                    f"flower.client must return a NumPyClient, not {type(made).__name__}"
                )
            return client

        return cls(node, make, context)

    def first_arrays(self) -> Arrays:
        return numbered(self.client.get_parameters({}))

    def _fit(self, arrays: Arrays, number: int) -> tuple[Arrays, int]:
        config = fit_config(number, self.node.run_config)
        returned, examples, _ = self.client.fit(list(arrays.values()), config)
        return numbered(returned), int(examples)

    def _evaluate(self, arrays: Arrays, number: int) -> Evaluation | None:
        if not hasattr(self.client, "evaluate"):
            return None
        config = fit_config(number, self.node.run_config)
        loss, examples, metrics = self.client.evaluate(list(arrays.values()), config)
        return Evaluation(int(examples), {**metrics, "loss": float(loss)})

    def _restore(self, state: Any) -> None:
        super()._restore(state)
        self.client = self._make()  # it may have read or kept the state as it was made


def _is_context(parameter: inspect.Parameter) -> bool:
    kind = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    return parameter.name == "context" or kind.rpartition(".")[2] == "Context"
