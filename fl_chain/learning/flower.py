"""Runs a Flower `NumPyClient` as a site. Flower passes a model as unnamed arrays in a fixed order,
so `names` here lists the tensors in that order."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fl_chain.errors import InputError, SetupError, UnusableUpdate
from fl_chain.learning.scores import Scores
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Layout, Model, is_bfloat16, is_float

logger = logging.getLogger(__name__)

Arrays = list[NDArray[Any]]
Config = Mapping[str, Any]


def numpy_client(client: Any) -> Any | None:
    """Returns `client` if it is a `NumPyClient`, or the one that `to_client()` made it from, or
    else None."""
    client = getattr(client, "numpy_client", client)
    return client if hasattr(client, "fit") and hasattr(client, "get_parameters") else None


def make_client(client_fn: Callable[..., Any], index: int, count: int, config: Config) -> Any:
    """Calls a `client_fn` as Flower does: with a `Context`, or with the client's id as text."""
    if "context" in inspect.signature(client_fn).parameters:
        try:
            from flwr.app import Context, RecordDict
        except ImportError:
            raise SetupError("a Flower client needs flwr: install the extra `flower`") from None
        node = {"partition-id": index, "num-partitions": count}
        made = client_fn(context=Context(0, index, node, RecordDict(), dict(config)))
    else:
        made = client_fn(str(index))
    if (client := numpy_client(made)) is None:
        raise InputError(f"flower.client must return a NumPyClient, not {type(made).__name__}")
    return client


def first_model(client: Any) -> tuple[Model, list[str]]:
    """Builds the first model from a client's own arrays. Returns it with the names made up for
    those arrays, in the client's order."""
    arrays = _arrays(client.get_parameters({}))
    if not arrays:
        raise InputError("the first Flower client has no get_parameters: give the model too")
    names = [f"array_{index:0{len(str(len(arrays)))}}" for index in range(len(arrays))]
    statistics = {names[i]: names[i - 1] for i in range(1, len(arrays)) if _is_variance(arrays, i)}
    tensors = dict(zip(names, arrays, strict=True))
    frozen = [name for name, a in tensors.items() if is_float(a) and np.isinf(a).any()]
    return Model.of(tensors, Layout(frozen, statistics=statistics)), names


def names_in(module: nn.Module, client: Any) -> list[str]:
    """Names the module's tensors that the client passes, in order. A client may pass the whole
    state, the parameters, or only those that train; the count of its arrays tells which."""
    parameters = dict(module.named_parameters())
    trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
    orders = [list(module.state_dict()), list(parameters), trained]
    count = len(client.get_parameters({}))
    return next((order for order in orders if len(order) == count), orders[0])


def arrays_of(model: Model, names: Sequence[str]) -> Arrays:
    """Returns a model's tensors as Flower passes them. They are copies, as a client may train in
    place, and bfloat16 becomes float32, as Flower lacks it."""
    tensors = (model.tensors[name] for name in names)
    return [t.astype(np.float32) if is_bfloat16(t) else t.copy() for t in tensors]


@dataclass(frozen=True)
class FlowerSite:
    """A site that trains and tests through a Flower client's `fit` and `evaluate`."""

    client: Any
    names: Sequence[str]
    config: Config

    def train(self, model: Model, number: int) -> Floats:
        returned, examples, _ = self.client.fit(arrays_of(model, self.names), self._config(number))
        if examples == 0:
            raise UnusableUpdate("its data is empty: fit reported 0 examples")
        if len(returned) != len(self.names):
            raise UnusableUpdate(
                f"its model has {len(returned)} arrays, but the federation's {len(self.names)}"
            )
        trained = dict(zip(self.names, _arrays(returned), strict=True))
        for name, array in trained.items():
            # Many clients load through torch.Tensor(), which gives a 0-d counter another shape.
            if not is_float(model.tensors[name]):
                trained[name] = model.tensors[name]
            elif array.dtype.kind not in "fiu":
                raise UnusableUpdate(f"its model's {name} is {array.dtype}, not real numbers")
        return model.update_to({**model.tensors, **trained})

    def test(self, model: Model, number: int) -> tuple[float, int, Config]:
        loss, count, metrics = self.client.evaluate(
            arrays_of(model, self.names), self._config(number)
        )
        return float(loss), int(count), metrics

    def _config(self, number: int) -> dict[str, Any]:
        return {"server_round": number, "current_round": number, **self.config}


def mean_scores(sites: Sequence[FlowerSite], model: Model, number: int) -> Scores:
    """Averages the clients' own evaluations of a model, weighted by their counts of examples. A
    client whose `evaluate` fails is left out."""
    results = []
    for site in sites:
        try:
            results.append(site.test(model, number))
        except Exception:  # its fit has said why, and the others' figures stand
            logger.debug("a Flower client's evaluate failed", exc_info=True)

    def mean(name: str) -> float | None:
        reported = [({**m, "loss": loss}.get(name), count) for loss, count, m in results]
        known = [(float(v), n) for v, n in reported if v is not None and isfinite(v) and n > 0]
        return sum(v * n for v, n in known) / sum(n for _, n in known) if known else None

    return Scores(mean("accuracy"), mean("auc"), mean("r2"), mean("loss"))


def _arrays(values: Sequence[Any]) -> Arrays:
    return [np.array(value) for value in values]  # a NumPy scalar becomes a 0-d array


def _is_variance(arrays: Arrays, index: int) -> bool:
    """Guesses from its neighbours whether an array is a batch normalisation's running variance.

    torch keeps the mean before it and a counter after it. In a new Keras layer, it is the last of
    four arrays of ones, zeros, zeros and ones.
    """
    array, before = arrays[index], arrays[max(index - 3, 0) : index]
    if not is_float(array) or array.ndim != 1 or before[-1].shape != array.shape:
        return False
    if any(a.ndim == 0 and a.dtype.kind == "i" for a in arrays[index + 1 : index + 2]):
        return bool((array >= 0).all())
    values = [set(a.tolist()) for a in (*before, array) if a.shape == array.shape]
    return values == [{1}, {0}, {0}, {1}]
