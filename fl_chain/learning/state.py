"""Moves weights between a torch module and the numpy arrays of a `Model`."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fl_chain.errors import InputError
from fl_chain.protocol.model import Layout
from fl_chain.protocol.tensor_file import Tensors, bfloat16, is_bfloat16, is_float

# An integer tensor with no more values than this may be a counter that a trial does not move.
_LARGEST_COUNTER = 1024


def tensors_of(module: nn.Module) -> Tensors:
    """Returns a module's state as numpy arrays. On the CPU, they are views of the module's
    memory."""
    return arrays_of(module.state_dict())


def arrays_of(tensors: Mapping[str, Tensor]) -> dict[str, NDArray[np.generic]]:
    return {name: _to_numpy(name, tensor) for name, tensor in tensors.items()}


def load(module: nn.Module, tensors: Tensors, strict: bool = True) -> None:
    module.load_state_dict({name: _to_torch(tensor) for name, tensor in tensors.items()}, strict)


def place_of(tensor: Tensor) -> object:
    """Says where a tensor's values are. Tied tensors have the same place."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def copied(module: nn.Module) -> nn.Module:
    """Returns a deep copy of a module. `copy.deepcopy` alone refuses the weights that weight norm
    and pruning work out from others."""
    worked_out = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, worked_out)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def same(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have equal values, where NaN equals NaN."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return first.equal(second) or bool(first.isclose(second, 0, 0, equal_nan=True).all())


@contextmanager
def structure_kept(module: nn.Module, but: Collection[nn.Module] = ()) -> Iterator[None]:
    """Undoes all that a `with` block does to a module beyond its `state_dict()`: hooks, attributes,
    modes, gradients, and the values of tensors that no model file holds.

    One module serves every round, and in a simulation every client. What training leaves on it,
    such as the hooks of Opacus or a hidden state, would break the next or carry data into it.
    The layers in `but` keep what is left on them.
    """
    layers = [layer for layer in module.modules() if layer not in but]
    parameters = list(module.parameters())
    tables: list[Any] = [vars(part) for part in (*layers, *parameters)]
    attributes = [value for table in tables for value in table.values()]
    # torch keeps a module's hooks, parameters and children in dictionaries among its attributes.
    tables += [value for value in attributes if isinstance(value, dict | list | set)]
    copies = [dict(table) if isinstance(table, dict) else list(table) for table in tables]
    attributes += [m._buffers.get(name) for m in layers for name in m._non_persistent_buffers_set]
    unsaved = [(value, value.detach().clone()) for value in attributes if _is_plain_tensor(value)]
    trains = [parameter.requires_grad for parameter in parameters]
    try:
        yield
    finally:
        for table, before in zip(tables, copies, strict=True):
            if table or before:
                table.clear()
                table.extend(before) if isinstance(table, list) else table.update(before)
        for tensor, values in unsaved:
            if not torch.equal(tensor, values):
                tensor.detach().copy_(values)
        for parameter, trained in zip(parameters, trains, strict=True):
            parameter.requires_grad, parameter.grad = trained, None


def _is_plain_tensor(value: object) -> bool:
    return type(value) is Tensor and value.is_leaf and value.layout == torch.strided


@dataclass(frozen=True)
class Snapshot:
    """A module's `tensors` at one moment, and their `layout` by version 1's rules.

    `changing` are copies. The others are frozen parameters, and views of the module's memory.
    `tables` names the large integer tensors that training leaves alone.
    """

    tensors: Tensors
    changing: Tensors
    layout: Layout
    tables: list[str]


def snapshot(module: nn.Module, rehearse: Callable[[], object] | None = None) -> Snapshot:
    """Takes a module's tensors, and works out which are frozen, tied or statistics.

    `rehearse` runs a trial batch. A buffer that it leaves alone is a constant, and is frozen:
    honest training would never undo a poisoner's change to it.
    """
    fixed = {
        name
        for name, live in module.state_dict(keep_vars=True).items()
        if isinstance(live, nn.Parameter) and not live.requires_grad
    }
    views = tensors_of(module)
    changing = {name: tensor.copy() for name, tensor in views.items() if name not in fixed}
    tensors, constant = {**views, **changing}, set(fixed)
    if rehearse:
        rehearse()
        after = tensors_of(module)
        constant |= {name for name in changing if np.array_equal(changing[name], after[name])}
        load(module, changing, strict=False)

    first_names: dict[object, str] = {}
    frozen, ties = [], {}
    for name, live in module.state_dict(keep_vars=True).items():
        tensor = tensors[name]
        if not is_float(tensor) or tensor.size == 0:
            continue
        first = first_names.setdefault(place_of(live), name)
        if first != name:
            ties[name] = first
        elif isinstance(live, nn.Parameter):
            frozen += [] if live.requires_grad else [name]
        elif not _is_statistic(name):
            frozen += [name] if name in constant or not np.isfinite(tensor).all() else []
    statistics = {
        name: mean
        for name in tensors.keys() - ties.keys() - set(frozen)
        if name.endswith("running_var") and (mean := name.removesuffix("var") + "mean") in tensors
    }
    tables = [n for n in constant if not is_float(views[n]) and views[n].size > _LARGEST_COUNTER]
    return Snapshot(tensors, changing, Layout(frozen, ties, statistics), sorted(tables))


def _is_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var"))


def _to_numpy(name: str, tensor: object) -> NDArray[np.generic]:
    if not isinstance(tensor, Tensor) or not is_dense(tensor):
        raise InputError(f"the model's {name} is not a dense tensor, so safetensors cannot hold it")
    if nn.parameter.is_lazy(tensor):
        raise InputError(f"the model's {name} has no shape yet: call the model once on an input")
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().cpu().view(torch.int16).numpy().view(bfloat16())
    return tensor.numpy(force=True)


def _to_torch(array: NDArray[np.generic]) -> Tensor:
    if is_bfloat16(array):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
