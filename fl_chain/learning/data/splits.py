"""Ways to divide one training set among clients. Each returns the indices of each client's
examples."""

import numpy as np
from numpy.typing import NDArray

from fl_chain.errors import InputError

Indices = NDArray[np.int64]


def split_evenly(
    labels: Indices, clients: int, _: float, rng: np.random.Generator
) -> list[Indices]:
    """Gives each client an equal, random part of the examples."""
    return np.array_split(rng.permutation(len(labels)), clients)


def split_dirichlet(
    labels: Indices, clients: int, alpha: float, rng: np.random.Generator
) -> list[Indices]:
    """Divides each class among the clients in Dirichlet(alpha) proportions. The smaller alpha is,
    the more skewed the split."""
    by_class = []
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        ends = np.cumsum(rng.dirichlet(np.full(clients, alpha)))[:-1] * len(members)
        by_class.append(np.split(members, ends.round().astype(np.int64)))
    return [np.concatenate(parts) for parts in zip(*by_class, strict=True)]


def split_by_groups(
    labels: Indices, clients: int, bias: float, rng: np.random.Generator
) -> list[Indices]:
    """Splits as Fang et al. do: the clients form a group for each class, and an example goes to its
    class's group with probability `bias`, else to another group."""
    classes, own = np.unique(labels, return_inverse=True)
    groups = len(classes)
    if not 2 <= groups <= clients:
        raise InputError(
            f"data.split=fang needs 2 or more classes, and a client for each of {groups}"
        )
    other = (own + rng.integers(1, groups, len(own))) % groups
    group = np.where(rng.random(len(own)) < bias, own, other)
    # Client c is in group c mod groups.
    assigned = group + groups * rng.integers((clients - group - 1) // groups + 1)
    return [np.flatnonzero(assigned == client) for client in range(clients)]


SPLITS = {"iid": split_evenly, "dirichlet": split_dirichlet, "fang": split_by_groups}
