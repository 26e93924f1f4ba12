"""Stacks examples into a batch, and splits a batch into a model's inputs and its targets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from fl_chain.errors import InputError

# A model's one argument, its positional ones, or its keyword ones.
Inputs = Tensor | list[Tensor] | dict[str, Tensor]
# Without labels the targets are empty. For a user's own loss they may be a nest of tensors.
Batch = tuple[Inputs, Tensor]

PAIRS = "(input, target) pairs of tensors or numbers, or dictionaries of them with a 'label'"
_TARGET_KEYS = ("label", "labels", "target", "targets", "y")
# A tokeniser's fields that are padded with zeros.
_MASKS = ("attention_mask", "token_type_ids", "position_ids", "special_tokens_mask")


class Ragged(InputError):
    """Raised for examples that differ in shape, and so do not stack."""


@dataclass(frozen=True)
class Padding:
    """What fills up tokenised examples: this `token` among the inputs, and this `label`."""

    token: int
    label: int


def stack(examples: Sequence[Any], padding: Padding | None = None) -> Any:
    """Collates as torch does by default, but reads a list of numbers as one tensor. With `padding`,
    tokenised examples are padded on the right and masked."""
    rows = [_with_tensors(example) for example in examples]
    try:
        if not isinstance(rows[0], Mapping):
            return default_collate(rows)
        fields = {key: [row[key] for row in rows] for key in rows[0]}
        if padding and "input_ids" in fields:
            fields |= _padded(fields, padding)
        return {
            key: default_collate(values) if _is_numeric(values[0]) else values
            for key, values in fields.items()
        }
    except (RuntimeError, TypeError, KeyError) as error:
        raise Ragged(
            f"its examples do not stack into a batch, so set train.collate: {error}"
        ) from error


def split(batch: Any, owner: str) -> Batch:
    """Tells a batch's inputs from its targets. `owner` names the data in errors."""
    match batch:
        case (Tensor() as inputs, Tensor() as targets):
            return inputs, targets
        case (Tensor() as inputs) | (Tensor() as inputs,):
            return inputs, _no_targets(inputs)
        case (Tensor(), Tensor(), *_, Tensor() as targets):
            return list(batch[:-1]), targets
        case (inputs, targets) if tensors_in(targets):
            if isinstance(inputs, Mapping):
                return _tensors_among(inputs), targets
            is_several = type(inputs) in (list, tuple) and isinstance(inputs[0], Tensor)
            return list(inputs) if is_several else [inputs], targets
        case Mapping() if tensors := _tensors_among(batch):
            keys = [key for key in _TARGET_KEYS if key in tensors]
            if len(keys) > 1:
                raise InputError(
                    f"{owner} has both {keys[0]!r} and {keys[1]!r}: keep one as the target, or "
                    "set train.collate"
                )
            targets = tensors.pop(keys[0]) if keys else _no_targets(tensors)
            if tensors:
                return tensors if len(tensors) > 1 else tensors.popitem()[1], targets
    raise InputError(f"{owner} must give {PAIRS}; for any other form, set train.step")


def has_labels(targets: object) -> bool:
    return not isinstance(targets, Tensor) or targets.numel() > 0


def tensors_in(nest: object) -> list[Tensor]:
    """Lists the tensors in lists, tuples and dictionaries of any depth."""
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [tensor for part in nest for tensor in tensors_in(part)]
    return [nest] if isinstance(nest, Tensor) else []


def changed(nest: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to all that plain lists, tuples and dictionaries hold, at any depth."""
    if type(nest) is dict:
        return {key: changed(part, change) for key, part in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)(changed(part, change) for part in nest)
    return change(nest)


def _no_targets(inputs: Inputs) -> Tensor:
    return torch.empty(*tensors_in(inputs)[0].shape[:1], 0)


def _tensors_among(named: Mapping[str, object]) -> dict[str, Tensor]:
    return {key: value for key, value in named.items() if isinstance(value, Tensor)}


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Number) or bool(tensors_in(value))


def _with_tensors(example: Any) -> Any:
    """Turns an example's lists of numbers into tensors, which torch would transpose instead."""
    if isinstance(example, Mapping):
        return {key: _as_tensor(value) for key, value in example.items()}
    if type(example) in (list, tuple):
        return [_with_tensors(p) if isinstance(p, Mapping) else _as_tensor(p) for p in example]
    return example


def _as_tensor(value: object) -> object:
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(value, list) or not isinstance(first, Number):
        return value
    try:
        return torch.tensor(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"an example's list is no tensor, so set train.collate: {error}") from None


def _padded(fields: Mapping[str, list[Any]], padding: Padding) -> dict[str, list[Tensor]]:
    """Returns those of a tokeniser's fields whose rows differ in length, padded."""
    fills = {"input_ids": padding.token, **dict.fromkeys(_MASKS, 0)}
    fills |= dict.fromkeys(_TARGET_KEYS, padding.label)
    known = {
        key: [torch.as_tensor(row) for row in rows]
        for key, rows in fields.items()
        if key in fills and _is_numeric(rows[0])
    }
    ragged = {key: rows for key, rows in known.items() if len({row.shape for row in rows}) > 1}
    if "input_ids" in ragged:
        ragged.setdefault("attention_mask", [torch.ones_like(row) for row in known["input_ids"]])
    return {
        key: list(pad_sequence(rows, batch_first=True, padding_value=fills[key]))
        for key, rows in ragged.items()
        if key not in _TARGET_KEYS or not rows[0].is_floating_point()
    }
