"""Converts between a model and the arrays that Flower passes, which have an order and may have
names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Layout, Model, is_bfloat16, is_float

# Arrays in Flower's order, by its keys. A list's keys are "0", "1" and so on.
Arrays = dict[str, NDArray[Any]]
# Maps each of those keys to the name of the model's tensor.
Names = Mapping[str, str]


def numbered(values: Iterable[Any]) -> Arrays:
    # A NumPy scalar becomes a 0-d array.
    return {str(index): np.array(value) for index, value in enumerate(values)}


def is_numbered(keys: Iterable[str]) -> bool:
    return all(key == str(index) for index, key in enumerate(keys))


def first_model(arrays: Arrays) -> tuple[Model, Names]:
    """Packs arrays as the first model. Those without names get names that keep their order."""
    if is_numbered(arrays):
        names = {key: f"array_{int(key):0{len(str(len(arrays)))}}" for key in arrays}
        order, values = list(names.values()), list(arrays.values())
        places = (i for i in range(1, len(values)) if _is_variance(values, i))
        statistics = {order[i]: order[i - 1] for i in places}
    else:
        names = {key: key for key in arrays}
        means = {k: k.removesuffix("var") + "mean" for k in arrays if k.endswith("running_var")}
        statistics = {variance: mean for variance, mean in means.items() if mean in arrays}
    tensors = {names[key]: array for key, array in arrays.items()}
    frozen = [name for name, a in tensors.items() if is_float(a) and np.isinf(a).any()]
    return Model.of(tensors, Layout(frozen, statistics=statistics)), names


def names_in(module: nn.Module, keys: Sequence[str] | None) -> Names:
    """Finds the module's tensors that Flower passes under `keys`; None stands for its whole state.

    A list may hold the whole state, the parameters, or only those that train; its length tells
    which.
    """
    state = list(module.state_dict())
    if keys is None or not is_numbered(keys):
        if unknown := [key for key in keys or () if key not in state]:
            raise InputError(f"the Flower app passes {unknown[0]}, which the model lacks")
        return {key: key for key in keys or state}
    parameters = dict(module.named_parameters())
    trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
    order = next((o for o in (state, list(parameters), trained) if len(o) == len(keys)), state)
    return {str(index): name for index, name in enumerate(order)}


def arrays_of(model: Model, names: Names) -> Arrays:
    """Returns a model's tensors as Flower passes them. They are copies, as a client may train in
    place, and bfloat16 becomes float32, as Flower lacks it."""
    tensors = {key: model.tensors[name] for key, name in names.items()}
    return {k: t.astype(np.float32) if is_bfloat16(t) else t.copy() for k, t in tensors.items()}


def update_of(model: Model, names: Names, returned: Arrays) -> Floats:
    """Returns the update from `model` to the arrays that a client has trained."""
    if len(returned) != len(names):
        raise UnusableUpdate(
            f"its model has {len(returned)} arrays, but the federation's {len(names)}"
        )
    if missing := [key for key in names if key not in returned]:
        raise UnusableUpdate(f"it was sent an array under the key {missing[0]}, and returned none")
    trained = dict(model.tensors)
    for key, name in names.items():
        # Integers stay: many clients load through torch.Tensor(), which reshapes a 0-d counter.
        if is_float(model.tensors[name]):
            trained[name] = array = returned[key]
            if array.dtype.kind not in "fiu":
                raise UnusableUpdate(f"its model's {name} is {array.dtype}, not real numbers")
    return model.update_to(trained)


def _is_variance(arrays: Sequence[NDArray[Any]], index: int) -> bool:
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
