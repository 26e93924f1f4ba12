"""Lengths and distances of updates, a row each."""

import numpy as np

from fl_chain.protocol.encoding import Floats


def lengths(rows: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("...i,...i", rows, rows)))


def unit(rows: Floats) -> Floats:
    """Zero stays zero."""
    return rows / np.maximum(lengths(rows), np.finfo(np.float64).tiny)[..., None]


def squared_distances(rows: Floats) -> Floats:
    gram = rows @ rows.T
    return np.asarray(np.maximum(gram.diagonal()[:, None] + gram.diagonal() - 2 * gram, 0))


def coordinates(rows: Floats) -> Floats:
    """As many short rows, with the same inner products."""
    scale = lengths(rows)  # so that a tiny row keeps its digits beside a large one
    gram = rows @ rows.T / np.maximum(np.outer(scale, scale), np.finfo(np.float64).tiny)
    values, vectors = np.linalg.eigh(gram)
    return np.asarray(scale[:, None] * vectors * np.sqrt(np.maximum(values, 0)))


def krum_scores(distances: Floats, hostile: int) -> Floats:
    """Each row's sum over its m − f − 2 nearest others, and at least one."""
    neighbours = max(len(distances) - hostile - 2, 1)
    return np.asarray(np.sort(distances, axis=1)[:, 1 : neighbours + 1].sum(axis=1))
