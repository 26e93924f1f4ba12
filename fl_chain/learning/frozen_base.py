"""Keeps a module's frozen tensors equal to the base that a model pins, with no copy of them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fl_chain.errors import UnusableUpdate
from fl_chain.learning import state
from fl_chain.protocol.base import WholeModel, pin_of
from fl_chain.protocol.model import Layout, Model, Pin, Tensors

# A tensor with no more values than this is watched whole, and a larger one by about as many.
_WATCHED_VALUES = 4096

Live = Mapping[str, Tensor]


class FrozenBase:
    """Hashes a module's base once, and from then on only watches it for changes.

    A base that is not the pinned one is replaced. `remake` builds the module anew, for when
    training has spoilt the base, and `fetch` gets one that building does not give.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.remake: Callable[[], nn.Module] | None = None
        self.fetch: Callable[[Pin], Tensors] | None = None
        self._own: Pin | None = None
        self._held: Pin | None = None
        self._stamps: dict[str, object] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"remake": None}  # it may hold a second module, or not pickle

    def adopt(self, first: Model) -> None:
        """Takes note that the module's present base is the one that `first` pins."""
        self._own = self._held = first.layout.base
        self._stamps = _stamps(self._module.state_dict(), first.layout)

    def hold(self, model: Model) -> None:
        """Puts the model's base into the module, unless it is there, or raises `UnusableUpdate`."""
        pin, layout = model.layout.base, model.layout
        if pin is None or self._is_in(self._module.state_dict(), layout):
            return
        if pin == self._own and self.remake and self._take(state.tensors_of(self.remake()), layout):
            return
        if self.fetch and self._take(self.fetch(pin), layout):
            return
        raise UnusableUpdate(
            f"its model's frozen tensors are not the base {pin.hash} that the committed model "
            "pins: load the same pretrained weights, in the same revision and type"
        )

    def changed_in(self, live: Live, layout: Layout) -> str | None:
        """Names a tensor of the base, which was held, that differs in a module's `live` state."""
        if layout.base is None or self._is_in(live, layout):
            return None
        stamps = _stamps(live, layout)
        return next((name for name in stamps if stamps[name] != self._stamps.get(name)), "the base")

    def joined(self, model: Model) -> WholeModel:
        """Returns a model with its base, which must be held. That is the module's own memory."""
        live, names = self._module.state_dict(), set(model.layout.frozen) - model.tensors.keys()
        return WholeModel(model, state.arrays_of({name: live[name] for name in names}))

    def _take(self, base: Tensors, layout: Layout) -> bool:
        """Loads a base into the module, and tells whether that gave it the pinned one."""
        if not base.keys() >= set(layout.frozen):
            return False
        named = {name: base[layout.ties.get(name, name)] for name in _names(layout)}
        state.load(self._module, named, strict=False)
        return self._is_in(self._module.state_dict(), layout)

    def _is_in(self, live: Live, layout: Layout) -> bool:
        """Whether `live` has the pinned base. It is hashed only if it may have been written to."""
        stamps = _stamps(live, layout)
        if (layout.base, stamps) == (self._held, self._stamps):
            return True
        for name in stamps.keys() & layout.ties.keys():
            tied, first = live[name], live[layout.ties[name]]
            if state.place_of(tied) != state.place_of(first) and not state.same(tied, first):
                return False
        if pin_of(state.arrays_of({name: live[name] for name in layout.frozen})) != layout.base:
            return False
        self._held, self._stamps = layout.base, stamps
        return True


def _names(layout: Layout) -> list[str]:
    frozen = set(layout.frozen)
    return [*layout.frozen, *(name for name, first in layout.ties.items() if first in frozen)]


def _stamps(live: Live, layout: Layout) -> dict[str, object]:
    return {name: _stamp(live[name]) for name in _names(layout)}


def _stamp(tensor: Tensor) -> object:
    """Returns something small that changes when the tensor does. torch counts the writes to a
    tensor, but not those through `.data` or numpy, which only a sample of its values can show."""
    step = tensor.numel() // _WATCHED_VALUES | 1  # odd, so that it meets every column
    sample = tensor.reshape(-1)[::step].clone(memory_format=torch.contiguous_format)
    values = tensor.dtype, tensor.shape, sample.cpu().view(torch.uint8).numpy().tobytes()
    if step == 1:
        return values
    return values, state.place_of(tensor), 0 if tensor.is_inference() else tensor._version
