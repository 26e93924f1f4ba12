"""Keeps the clients' data out of the first model, although trials run the module on that data."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Number
from typing import Any

import torch
from blake3 import blake3
from torch import Tensor, nn

from fl_chain.errors import InputError
from fl_chain.learning import state
from fl_chain.learning.batches import changed
from fl_chain.learning.modes import is_within

# A frozen parameter with more values than this is only hashed, as a base is too large to copy.
_MOST_COPIED = 2**16
REMEDY = "call the model once on public or made-up inputs as you build it"


class AsBuilt:
    """Remembers the values of a module's tensors, to undo what running it writes to them. A lazy
    tensor is remembered once `note` finds it with a shape."""

    def __init__(self, module: nn.Module) -> None:
        self._copies: dict[Tensor, Tensor] = {}
        self._digests: dict[Tensor, bytes] = {}
        self._module = module
        self.note(module)

    def note(self, layer: nn.Module) -> None:
        """Remembers those of a layer's tensors that are not known yet."""
        for tensor in _tensors(layer):
            if self._knows(tensor):
                continue
            is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            if is_frozen and tensor.numel() > _MOST_COPIED:
                self._digests[tensor] = _digest(tensor)
            else:
                self._copies[tensor] = tensor.detach().clone()

    def restore(self) -> list[str]:
        """Puts back the copied values, and names the tensors that had others. One that has taken
        another shape keeps that, and is filled with zeros."""
        written = []
        for tensor, name in _tensors(self._module).items():
            if (copy := self._copies.get(tensor)) is None or state.same(copy, tensor):
                continue
            if copy.shape != tensor.shape:
                copy = self._copies[tensor] = torch.zeros_like(tensor)
            tensor.detach().copy_(copy)
            written.append(name)
        return written

    def check(self) -> None:
        """Raises `InputError` unless every tensor is as it was built."""
        names = _tensors(self._module)
        spoilt = [names[t] for t, digest in self._digests.items() if _digest(t) != digest]
        spoilt += [name for tensor, name in names.items() if not self._knows(tensor)]
        if spoilt := spoilt + self.restore():
            raise InputError(
                f"the model writes to its {spoilt[0]} as it runs, which would put a client's data "
                f"into the first model: let that tensor train or, if it is set only once, {REMEDY}"
            )

    def _knows(self, tensor: Tensor) -> bool:
        return tensor in self._copies or tensor in self._digests


def lazy_layers(module: nn.Module) -> list[nn.Module]:
    """Lists the layers that take their shapes from their first input."""
    return [
        layer
        for layer in module.modules()
        if any(map(nn.parameter.is_lazy, (*layer.parameters(False), *layer.buffers(False))))
    ]


@contextmanager
def shaping(module: nn.Module, built: AsBuilt) -> Iterator[None]:
    """Lets a call of the module give its lazy layers their shapes, and leave nothing else on it.
    Those layers get made-up inputs, as they may start their weights from the values too."""
    lazy = lazy_layers(module)
    with state.structure_kept(module, but=lazy), ExitStack() as hooks:
        for layer in lazy:
            hooks.enter_context(
                layer.register_forward_pre_hook(
                    lambda _, *inputs: changed(inputs, _made_up), prepend=True, with_kwargs=True
                )
            )
            hooks.enter_context(layer.register_forward_hook(lambda own, *_: built.note(own)))
        yield


class Flags:
    """The flags by which layers such as ActNorm know that they have set their parameters from a
    first batch. They must be raised: no round moves one, so each would start the layer anew."""

    def __init__(self) -> None:
        self._flags: list[tuple[nn.Module, str]] = []

    def find(self, module: nn.Module, built: AsBuilt, run: Callable[[], object]) -> list[str]:
        """Names the tensors that `run` sets only while a flag of their layer is lowered, and raises
        the flags of those that are parameters. A buffer might never get its values otherwise."""
        lowered, layers = _lowered(module), dict(module.named_modules())
        with state.structure_kept(module):
            run()
            flags = sorted(lowered - _lowered(module))
        written = set(built.restore()) - {f"{path}.{name}".lstrip(".") for path, name in flags}
        if not (flags and written):
            return []
        with state.structure_kept(module):
            for path, name in flags:
                _raise(layers[path], name)
            run()
        set_once = written - set(built.restore())
        parameters = set_once & dict(module.named_parameters()).keys()
        self._flags = [
            (layers[path], name)
            for path, name in flags
            if any(is_within(parameter, path) for parameter in parameters)
        ]
        self.raise_all()
        built.note(module)
        return sorted(set_once)

    def raise_all(self) -> None:
        for layer, name in self._flags:
            _raise(layer, name)


def _lowered(module: nn.Module) -> set[tuple[str, str]]:
    """Finds what may be a flag that is not raised, as its layer's path and its own name."""
    return {
        (path, name)
        for path, layer in module.named_modules()
        for name, value in (vars(layer) | layer._buffers).items()
        if name != "training" and (value is False or _is_whole_zero(value))
    }


def _is_whole_zero(value: object) -> bool:
    is_single = isinstance(value, Tensor) and value.numel() == 1 and not value.is_floating_point()
    return is_single and not value


def _raise(layer: nn.Module, name: str) -> None:
    flag = getattr(layer, name)
    if not flag:  # replaced and not written to, so that `structure_kept` can undo it
        setattr(layer, name, torch.ones_like(flag) if isinstance(flag, Tensor) else True)


def _made_up(part: Any) -> Any:
    """Stands in for a lazy layer's argument, and draws nothing from the global generator."""
    if part is None or isinstance(part, Number | str):
        return part
    if not isinstance(part, Tensor):
        raise InputError(f"a lazy layer takes a {type(part).__name__}, so {REMEDY}")
    if not part.is_floating_point():
        return torch.zeros_like(part)
    return torch.randn(part.shape, generator=torch.Generator()).to(part)


def _tensors(module: nn.Module) -> dict[Tensor, str]:
    """Names the parameters and buffers that a model's file would hold now."""
    saved = module.state_dict(keep_vars=True)
    return {
        tensor: name
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if name in saved and not nn.parameter.is_lazy(tensor) and state.is_dense(tensor)
    }


def _digest(tensor: Tensor) -> bytes:
    return blake3(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data).digest()
