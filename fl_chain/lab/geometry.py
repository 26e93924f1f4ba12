"""Computes lengths and distances of updates, which are the rows of a matrix."""

import numpy as np

from fl_chain.protocol.encoding import Floats


def lengths(rows: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("...i,...i", rows, rows)))


def unit(rows: Floats) -> Floats:
    """Scales each row to length 1. A row of zeros stays zero."""
    return rows / np.maximum(lengths(rows), np.finfo(np.float64).tiny)[..., None]


def squared_distances(rows: Floats) -> Floats:
    gram = rows @ rows.T
    return np.asarray(np.maximum(gram.diagonal()[:, None] + gram.diagonal() - 2 * gram, 0))


def coordinates(rows: Floats) -> Floats:
    """Returns short rows with the same inner products as `rows`: m rows need only m coordinates."""
    scale = lengths(rows)  # so that a tiny row keeps its digits beside a large one
    gram = rows @ rows.T / np.maximum(np.outer(scale, scale), np.finfo(np.float64).tiny)
    values, vectors = np.linalg.eigh(gram)
    return np.asarray(scale[:, None] * vectors * np.sqrt(np.maximum(values, 0)))


def krum_scores(distances: Floats, hostile: int) -> Floats:
    """Returns each update's Krum score: the sum of its distances to its m − f − 2 nearest others,
    and to at least one."""
    neighbours = max(len(distances) - hostile - 2, 1)
    return np.asarray(np.sort(distances, axis=1)[:, 1 : neighbours + 1].sum(axis=1))
