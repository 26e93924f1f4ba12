"""Reads batches of inputs and targets from whatever kind of dataset a user gives."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from fl_chain.errors import InputError

# A model's one argument, its positional ones, or its keyword ones.
Inputs = Tensor | list[Tensor] | dict[str, Tensor]
Batch = tuple[Inputs, Tensor]

# The batch size for passes that keep no gradients.
_READING_BATCH = 256
_TARGET_KEYS = ("label", "labels", "target", "targets", "y")


class Examples(Protocol):
    """A set of examples from which training can take any batch, by index."""

    @property
    def dataset(self) -> Any:
        """The dataset that is passed to a user's own training function."""

    def __len__(self) -> int: ...

    def batch(self, indices: Tensor) -> Batch: ...


class DatasetExamples:
    """Adapts a torch dataset, or a pair of arrays, to `Examples`. `owner` names it in errors."""

    def __init__(self, dataset: Any, owner: str) -> None:
        if _is_pair_of_arrays(dataset):
            inputs, targets = (torch.as_tensor(np.require(a, None, ["C", "W"])) for a in dataset)
            if len(inputs) != len(targets):
                raise InputError(f"{owner} has {len(inputs)} inputs but {len(targets)} targets")
            dataset = TensorDataset(inputs, targets)
        elif isinstance(dataset, IterableDataset):
            dataset = list(dataset)  # to shuffle it, and to read it every round
        elif not hasattr(dataset, "__len__"):
            raise InputError(
                f"{owner} must be a dataset with a length, not {type(dataset).__name__}"
            )
        self.dataset, self._owner = dataset, owner

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: Tensor) -> Batch:
        """Stacks the examples at `indices`, tuples or dictionaries, into inputs and targets."""
        if isinstance(self.dataset, DataLoader):
            raise InputError(f"{self._owner} is a DataLoader: pass its dataset")
        match _gather(self.dataset, indices):
            case (Tensor() as inputs, Tensor() as targets):
                return inputs, targets
            case (Mapping() as named, Tensor() as targets):
                return _tensors_among(named), targets
            case ([Tensor(), *_] as parts, Tensor() as targets):
                return list(parts), targets
            case (Tensor(), Tensor(), *_, Tensor() as targets) as parts:
                return list(parts[:-1]), targets
            case Mapping() as row:
                tensors = _tensors_among(row)
                keys = [key for key in _TARGET_KEYS if key in tensors]
                if len(keys) == 1 and len(tensors) > 1:
                    targets = tensors.pop(keys[0])
                    return tensors if len(tensors) > 1 else tensors.popitem()[1], targets
        raise InputError(
            f"{self._owner} must give (input, target) pairs of tensors or numbers, or "
            "dictionaries of them with a 'label'"
        )


def read_all(examples: Examples) -> Iterator[Batch]:
    """Yields all the examples in order, in batches."""
    return map(examples.batch, torch.split(torch.arange(len(examples)), _READING_BATCH))


def all_targets(examples: Examples) -> Tensor:
    """Returns every example's target, without loading the inputs where that can be avoided."""
    if (targets := _targets_in_memory(examples.dataset)) is not None:
        return targets
    return torch.cat([targets for _, targets in read_all(examples)])


def fingerprint(groups: Iterable[Examples]) -> str:
    """Hashes datasets, well enough to notice that they have changed. Only tensors in memory are
    hashed by content; of data that is read on demand, only the size and a subset's indices
    count."""
    digest, seen = blake3(), set()
    for group in groups:
        digest.update(b"%d," % len(group))
        whole = group.dataset
        if isinstance(whole, Subset):
            digest.update(np.asarray(whole.indices).tobytes())
            whole = whole.dataset
        if isinstance(whole, TensorDataset) and id(whole) not in seen:
            seen.add(id(whole))
            for tensor in whole.tensors:
                digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _is_pair_of_arrays(dataset: object) -> bool:
    is_pair = isinstance(dataset, tuple) and len(dataset) == 2
    return is_pair and all(hasattr(part, "__array__") for part in dataset)  # type: ignore[attr-defined]


def _tensors_among(named: Mapping[str, object]) -> dict[str, Tensor]:
    return {key: value for key, value in named.items() if isinstance(value, Tensor)}


def _targets_in_memory(dataset: Any) -> Tensor | None:
    if type(dataset) is Subset and (targets := _targets_in_memory(dataset.dataset)) is not None:
        return targets[torch.as_tensor(dataset.indices, dtype=torch.long)]
    if type(dataset) is TensorDataset and len(dataset.tensors) > 1:
        return dataset.tensors[-1]
    return getattr(dataset, "all_targets", None)


def _gather(dataset: Any, indices: Tensor) -> Any:
    # Tensors in memory give a whole batch in one step. A subclass may transform each example.
    if type(dataset) is Subset:
        return _gather(dataset.dataset, torch.as_tensor(dataset.indices)[indices])
    if type(dataset) is TensorDataset:
        return [tensor.index_select(0, indices) for tensor in dataset.tensors]
    examples = [dataset[index] for index in indices.tolist()]
    try:
        return default_collate(examples)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"its examples do not stack into a batch: {error}") from error
