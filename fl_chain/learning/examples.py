"""Labelled examples, a batch at a time."""

from collections.abc import Iterator, Sized
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from fl_chain.errors import InputError

# For passes that keep no gradients.
_READING_BATCH = 500


class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs, and their classes."""


class DatasetExamples:
    """A torch dataset of (input, class) pairs. `owner` says whose it is, in errors."""

    def __init__(self, dataset: Dataset[Any], owner: str) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"{owner} must be a dataset with a length, not {type(dataset).__name__}"
            )
        self._dataset, self._owner = dataset, owner

    def __len__(self) -> int:
        return len(cast(Sized, self._dataset))

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        match _gather(self._dataset, indices):
            case (Tensor() as inputs, Tensor() as labels):
                if labels.is_floating_point() or labels.ndim != 1:
                    raise InputError(f"{self._owner} must label each input with one integer class")
                return inputs, labels.long()
        raise InputError(f"{self._owner} must give (input, class) pairs of tensors or numbers")


def read_all(examples: Examples) -> Iterator[tuple[Tensor, Tensor]]:
    return map(examples.batch, torch.split(torch.arange(len(examples)), _READING_BATCH))


def _gather(dataset: Any, indices: Tensor) -> object:
    # Tensors in memory give a whole batch in one step. A subclass may transform each example.
    if type(dataset) is Subset:
        return _gather(dataset.dataset, torch.as_tensor(dataset.indices)[indices])
    if type(dataset) is TensorDataset:
        return [tensor.index_select(0, indices) for tensor in dataset.tensors]
    return default_collate([dataset[index] for index in indices.tolist()])
