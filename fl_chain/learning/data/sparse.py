"""Holds a table's encoded rows without the zeros of its categories."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

# One input of each row: its place among the inputs, which may differ by row, and its values.
Entry = tuple[int | NDArray[np.int64], NDArray[Any]]


def dense_rows(entries: Sequence[Entry], count: int, width: int) -> Tensor:
    by_column = np.zeros((width, count), np.float32)
    for place, values in entries:
        by_column[place, slice(None) if isinstance(place, int) else np.arange(count)] = values
    return torch.from_numpy(np.ascontiguousarray(by_column.T))


class SparseRows(TensorDataset):
    """A dataset of `width` inputs a row, which stores only the places and the values of those that
    may not be 0, and expands the rows that are asked for."""

    def __init__(self, places: Tensor, values: Tensor, width: int, targets: Tensor) -> None:
        self._places, self._values, self._width, self.all_targets = places, values, width, targets

    @classmethod
    def of(cls, entries: Sequence[Entry], width: int, targets: Tensor) -> Self:
        shape = len(targets), len(entries)
        places, values = np.empty(shape, np.int32), np.empty(shape, np.float32)
        for column, entry in enumerate(entries):
            places[:, column], values[:, column] = entry
        return cls(torch.from_numpy(places), torch.from_numpy(values), width, targets)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        tensors = zip(*((p._places, p._values, p.all_targets) for p in parts), strict=True)
        places, values, targets = map(torch.cat, tensors)
        return cls(places, values, parts[0]._width, targets)

    @property
    def tensors(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        """All the rows, expanded, and the targets."""
        return self[:]

    def __len__(self) -> int:
        return len(self.all_targets)

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return self.inputs_at(index), self.all_targets[index]

    def pieces(self) -> Iterator[Tensor]:
        """Yields what `tensors` holds, in order, without expanding all the rows at once."""
        size = 1 + 2**20 // self._width
        yield from (self.inputs_at(slice(at, at + size)) for at in range(0, len(self), size))
        yield self.all_targets

    def inputs_at(self, index: Any) -> Tensor:
        values = self._values[index]
        rows = values.new_zeros(*values.shape[:-1], self._width)
        return rows.scatter_(-1, self._places[index].long(), values)
