"""Calls a user's module on a batch, and finds the scores and the loss in what it returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fl_chain.errors import InputError
from fl_chain.learning.batches import Inputs, changed, tensors_in

# The arguments by which a module may take the targets, to work out its own loss.
_LABEL_ARGUMENTS = ("labels", "label", "targets", "target")


class Caller:
    """Passes inputs to a module as its `forward` asks for them, on its device and in its type."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._device = device
        self._type = next(p.dtype for p in module.parameters() if p.is_floating_point())
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
        except ValueError:  # a scripted module has no signature
            parameters = list(inspect.signature(module.__call__).parameters.values())
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.arguments = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def call(
        self, module: Callable[..., Any], inputs: Inputs, labels: Mapping[str, Tensor] | None = None
    ) -> Any:
        """Returns all that the module gives for `inputs`. `labels` are further keywords."""
        ordered, named = self._bound(inputs)
        ordered, named = changed((ordered, named), self._fitted)
        for name, targets in (labels or {}).items():
            # Python's floats are doubles, and half precision would round a regression's targets.
            wide = torch.promote_types(self._type, torch.float32)
            named[name] = changed(targets, lambda t, wide=wide: self._fitted(t, wide))  # type: ignore[misc]
        try:
            return module(*ordered, **named)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            taken = [f"{t.dtype} inputs of shape {tuple(t.shape[1:])}" for t in tensors_in(inputs)]
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"the model cannot take {[*taken, 'these inputs'][0]}"
                f"{' with these labels' if labels else ''}: {cause}"
            ) from error

    def moved(self, nest: Any) -> Any:
        """Puts a batch, or a part of one, on the module's device, and changes nothing else."""
        if self._device.type == "cpu":
            return nest
        return changed(nest, lambda part: part.to(self._device) if hasattr(part, "to") else part)

    def label_argument(self, inputs: Inputs) -> str | None:
        """Names the argument by which the module might take the targets of these inputs."""
        count = len(inputs) if isinstance(inputs, list) else isinstance(inputs, Tensor)
        free = [name for name in _LABEL_ARGUMENTS if name in self.arguments[count:]]
        if count and len(self._required) == count + 1:  # one is left to fill, whatever its name
            return self._required[count]
        return next(iter(free), "labels" if self._takes_any else None)

    def left_out(self, inputs: Inputs) -> list[str]:
        """Names the fields of a dictionary of inputs that the module does not get."""
        if not isinstance(inputs, dict):
            return []
        ordered, named = self._bound(inputs)
        given = {id(tensor) for tensor in (*ordered, *named.values())}
        return [key for key, tensor in inputs.items() if id(tensor) not in given]

    def _bound(self, inputs: Inputs) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Splits inputs into positional and keyword arguments. A dictionary's fields go by name.
        Where none has the name of the first argument, the only one that could be it goes there."""
        if not isinstance(inputs, dict):
            return [inputs] if isinstance(inputs, Tensor) else inputs, {}
        known = {key: t for key, t in inputs.items() if key in self.arguments}
        others = {key: t for key, t in inputs.items() if key not in known}
        first = self.arguments[0] if self.arguments else None
        needs_first = first in self._required or not (known or self._takes_any)
        ordered = []
        if others and needs_first and first not in known:
            # Beside an array, one number for each example is bookkeeping, such as its index.
            chosen = [key for key, t in others.items() if t.ndim > 1 or len(others) == 1]
            if len(chosen) != 1:
                raise InputError(
                    f"the model takes {', '.join(self.arguments)}, but an example has "
                    f"{', '.join(inputs)}: name its fields as those, or set train.collate"
                )
            ordered.append(others.pop(chosen[0]))
        return ordered, known | others if self._takes_any else known

    def _fitted(self, part: Any, floats: torch.dtype | None = None) -> Any:
        if not isinstance(part, Tensor):
            return self.moved(part)
        return part.to(self._device, (floats or self._type) if part.is_floating_point() else None)


def find_scores(outputs: Any) -> Tensor | None:
    """Picks the tensor of scores from a model's outputs: its `logits`, or else the first."""
    outputs = getattr(outputs, "logits", outputs)
    if isinstance(outputs, Mapping):
        found = [value for key, value in outputs.items() if key != "loss"]
        outputs = outputs.get("logits", found[0] if len(found) == 1 else None)
    if isinstance(outputs, tuple | list) and outputs:
        after_loss = len(outputs) > 1 and _is_scalar(outputs[0])
        outputs = outputs[after_loss]
    if not isinstance(outputs, Tensor):
        return None
    return outputs[None] if outputs.ndim == 0 else outputs


def scores_in(outputs: Any) -> Tensor:
    """As `find_scores`, for a caller that cannot do without them."""
    if (scores := find_scores(outputs)) is None:
        raise InputError(
            f"the model must return a tensor or `logits`, not {type(outputs).__name__}; or set "
            "train.loss or train.step to a function that reads its outputs"
        )
    return scores


def named_loss(outputs: Any) -> Tensor | None:
    """Returns what a model's outputs call `loss`, if anything."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    return loss if isinstance(loss, Tensor) else None


def find_loss(outputs: Any) -> Tensor | None:
    """Picks the loss from a model's outputs: its `loss`, or else the only single number."""
    if (loss := named_loss(outputs)) is not None:
        return loss
    parts = outputs if isinstance(outputs, tuple | list) else [outputs]
    scalars = [part for part in parts if _is_scalar(part)]
    return scalars[0] if len(scalars) == 1 else None


def one_number(loss: object, source: str) -> Tensor:
    """Returns a loss as a scalar, or raises an `InputError` that names its `source`."""
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(()) if loss.ndim else loss
    found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
    raise InputError(f"{source} must give a tensor of one number as the loss, not {found}")


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
