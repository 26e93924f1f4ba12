"""The protocol's arithmetic on plain integers, to check the real code against."""

from fractions import Fraction

import numpy as np

from fl_chain.protocol.measurements import Measurements

P = 2**61 - 1
UNIT = 2**23 - 2**15


def as_integers(array):
    return np.array(np.asarray(array).tolist(), dtype=object)


def squared_distances(vectors):
    rows = as_integers(vectors)
    return [[int(((a - b) ** 2).sum()) for b in rows] for a in rows]


def measurements_of(directions, last_step=None, momentum=0):
    headings = (
        [0] * len(directions)
        if last_step is None
        else as_integers(directions) @ as_integers(last_step)
    )
    norms = (as_integers(directions) ** 2).sum(axis=1)
    return Measurements(
        np.array(norms, np.uint64),
        np.zeros((len(directions), 2), np.uint64),
        np.array(squared_distances(directions), np.uint64),
        np.array([*(heading % P for heading in headings), momentum], np.uint64),
    )


def unit_directions(rng, count, dimension=12):
    vectors = rng.standard_normal((count, dimension))
    return np.rint(UNIT * vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.int64)


def pack(words):
    return b"".join(int(word).to_bytes(8, "big") for word in words)


def shamir(rng, packed, degree, edges):
    """Each edge's packed shares of packed secrets, on random polynomials."""
    secrets = as_integers(np.frombuffer(packed, ">u8"))
    rows = [secrets, *as_integers(rng.integers(P, size=(degree, len(secrets))))]
    return [pack(sum(r * (k + 1) ** i for i, r in enumerate(rows)) % P) for k in range(edges)]


def meets_floor(weights, hostile):
    ranked = sorted(weights, reverse=True)
    return sum(weight**2 for weight in ranked[hostile + 1 :]) >= 2 * ranked[0] ** 2 > 0


def cap_by_search(weights, hostile):
    low, high = 0, max(weights)
    while low < high:
        cap = (low + high + 1) // 2
        if meets_floor([min(w, cap) for w in weights], hostile):
            low = cap
        else:
            high = cap - 1
    return [min(w, low) for w in weights]


def floored(proportions, hostile):
    capped = cap_by_search(proportions, hostile)
    if not any(capped):
        return None
    rounded = [int(Fraction(4096 * w, max(capped)) + Fraction(1, 2)) for w in capped]
    return cap_by_search(rounded, hostile)


def krum_outliers(directions, norms, hostile):
    updates = as_integers(directions) * np.array(norms, object)[:, None]
    count = len(norms)
    scores = []
    for i, row in enumerate(squared_distances(updates)):
        scores.append(sum(sorted(row[:i] + row[i + 1 :])[: count - hostile - 2]))
    ranking = sorted(range(count), key=lambda i: (scores[i], i))
    return sorted(ranking[max(count - hostile, hostile + 3) :])
