"""Reads batches of inputs and targets from whatever kind of dataset a user gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from fl_chain.errors import InputError
from fl_chain.learning.batches import Batch as Batch
from fl_chain.learning.batches import Padding, Ragged, split, stack
from fl_chain.learning.data.sparse import SparseRows

Collate = Callable[[list[Any]], Any]

# The batch size for passes that keep no gradients.
READING_BATCH = 256


class Examples(Protocol):
    """A set of examples from which training can take any batch, by index."""

    @property
    def dataset(self) -> Any:
        """The dataset that is passed to a user's own training function."""

    def __len__(self) -> int: ...

    def batch(self, indices: Tensor) -> Batch: ...


class DatasetExamples:
    """Adapts a dataset, or a pair of arrays, to `Examples`. `owner` names it in errors. Examples
    become a batch by the user's `collate`, or else are stacked, with `padding` if that is given."""

    def __init__(
        self,
        dataset: Any,
        owner: str,
        collate: Collate | None = None,
        padding: Padding | None = None,
    ) -> None:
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
        self._collate, self._padding = collate, padding

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: Tensor) -> Batch:
        """Returns the inputs and the targets of the examples at `indices`."""
        return split(self.collated(indices), self._owner)

    def collated(self, indices: Tensor) -> Any:
        """Returns the examples at `indices` as one batch, in whatever form they have."""
        dataset: Any = self.dataset
        if isinstance(dataset, DataLoader):
            raise InputError(f"{self._owner} is a DataLoader: pass its dataset")
        if isinstance(dataset, Mapping) and 0 not in dataset:
            raise InputError(
                f"{self._owner} is a dictionary of {', '.join(map(str, dataset)):.80}, not a "
                "dataset: pass one split, or a list of examples"
            )
        # Tensors in memory give a whole batch in one step. A subclass may transform each example.
        while type(dataset) is Subset:
            indices = torch.as_tensor(dataset.indices)[indices]
            dataset = dataset.dataset
        if type(dataset) is TensorDataset and self._collate is None:
            return [tensor.index_select(0, indices) for tensor in dataset.tensors]
        if type(dataset) is SparseRows and self._collate is None:
            return list(dataset[indices])
        examples = [dataset[index] for index in indices.tolist()]
        if self._collate is None:
            return stack(examples, self._padding)
        try:
            return self._collate(examples)
        except Exception as error:
            raise InputError(f"train.collate raised {type(error).__name__}: {error}") from error

    def targets_in_memory(self) -> Tensor | None:
        """Returns every example's target, if that needs no input to be loaded."""
        return None if self._collate else _targets_in_memory(self.dataset)


def is_dataset(value: object) -> bool:
    """Whether this is a dataset of torch's or of Hugging Face's."""
    return isinstance(value, Dataset) or hasattr(value, "column_names")


def in_order(read: Callable[[Tensor], Any], count: int, size: int) -> Iterator[tuple[Any, int]]:
    """Yields what `read` makes of each `size` indices below `count`, and how many those were.
    Examples that do not stack come one by one."""
    for indices in torch.split(torch.arange(count), size) if count else ():
        try:
            batch = read(indices)
        except Ragged:
            yield from ((read(index), 1) for index in indices[:, None])
        else:
            yield batch, len(indices)


def read_all(examples: Examples, size: int = READING_BATCH) -> Iterator[Batch]:
    """Yields all the examples in order, in batches."""
    return (batch for batch, _ in in_order(examples.batch, len(examples), size))


def targets_of(examples: Examples) -> Iterator[Tensor]:
    """Yields all the targets in batches, without loading the inputs where that can be avoided."""
    known = examples.targets_in_memory() if isinstance(examples, DatasetExamples) else None
    if known is None:
        yield from (targets for _, targets in read_all(examples))
    elif len(known):
        yield known


def all_targets(examples: Examples) -> Tensor:
    """Returns every example's target. They must be alike in shape."""
    parts = list(targets_of(examples))
    shapes = {part.shape[1:] if isinstance(part, Tensor) else None for part in parts}
    if len(shapes) > 1 or None in shapes or not parts[0].numel():
        raise InputError("this needs a target for each example, and all of one shape")
    return torch.cat(parts) if len(parts) > 1 else parts[0]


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
            for tensor in whole.pieces() if isinstance(whole, SparseRows) else whole.tensors:
                digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _is_pair_of_arrays(dataset: object) -> bool:
    is_pair = isinstance(dataset, tuple) and len(dataset) == 2
    return is_pair and all(hasattr(part, "__array__") for part in dataset)  # type: ignore[attr-defined]


def _targets_in_memory(dataset: Any) -> Tensor | None:
    if type(dataset) is Subset and (targets := _targets_in_memory(dataset.dataset)) is not None:
        return targets[torch.as_tensor(dataset.indices, dtype=torch.long)]
    if type(dataset) is TensorDataset and len(dataset.tensors) > 1:
        return dataset.tensors[-1]
    return getattr(dataset, "all_targets", None)
