"""Ways to deal one training set out to clients."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def split_evenly(count: int, clients: int, rng: np.random.Generator) -> list[Indices]:
    return np.array_split(rng.permutation(count), clients)


def split_dirichlet(
    labels: NDArray[np.int64], clients: int, alpha: float, rng: np.random.Generator
) -> list[Indices]:
    """Each class goes to the clients in Dirichlet(alpha) proportions; a small alpha is skewed."""
    by_class = []
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        ends = np.cumsum(rng.dirichlet(np.full(clients, alpha)))[:-1] * len(members)
        by_class.append(np.split(members, ends.round().astype(np.int64)))
    return [np.concatenate(parts) for parts in zip(*by_class, strict=True)]
