"""Published rules that need the updates in the clear, or that the contract has no code for."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fl_chain.errors import InputError
from fl_chain.lab.defence import Aggregate, Context
from fl_chain.lab.geometry import krum_scores, squared_distances
from fl_chain.protocol.encoding import Floats


def fedavg(updates: Floats, context: Context) -> Aggregate:
    return _weighted(updates, np.array(context.sizes_of(len(updates)), np.float64))


def krum(updates: Floats, context: Context) -> Aggregate:
    """Picks the one update with the least sum of squared distances to its nearest neighbours
    (Blanchard, El Mhamdi, Guerraoui and Stainer)."""
    return _lowest(updates, krum_scores(squared_distances(updates), context.hostile), 1)


def krum_plain(updates: Floats, context: Context) -> Aggregate:
    """Runs Krum as Fang et al. define it: by distances, not their squares."""
    return _lowest(updates, krum_scores(np.sqrt(squared_distances(updates)), context.hostile), 1)


def multi_krum(updates: Floats, context: Context) -> Aggregate:
    """Averages the m − f updates with the lowest Krum scores."""
    scores = krum_scores(squared_distances(updates), context.hostile)
    return _lowest(updates, scores, len(updates) - context.hostile)


def trimmed_mean(updates: Floats, context: Context) -> Floats:
    """Averages each coordinate without its f largest and f smallest values (Yin, Chen, Ramchandran
    and Bartlett)."""
    hostile = context.hostile
    _require(updates, 2 * hostile + 1, "trimmed-mean needs 2f+1")
    return np.asarray(_by_coordinate(updates)[:, hostile : len(updates) - hostile].mean(axis=1))


def median(updates: Floats, context: Context) -> Floats:
    count = len(updates)
    return np.asarray(_by_coordinate(updates)[:, [(count - 1) // 2, count // 2]].mean(axis=1))


def bulyan(updates: Floats, context: Context) -> Floats:
    """Picks m − 2f updates by repeated Krum, and then averages the values nearest each coordinate's
    median (El Mhamdi, Guerraoui and Rouault)."""
    hostile = context.hostile
    _require(updates, 4 * hostile + 3, "bulyan needs 4f+3")
    distances, left, picked = squared_distances(updates), list(range(len(updates))), []
    while len(left) > 2 * hostile:
        picked.append(left.pop(int(krum_scores(distances[np.ix_(left, left)], hostile).argmin())))
    chosen = updates[picked]
    nearest = np.abs(chosen - median(chosen, context)).argsort(axis=0)[: len(picked) - 2 * hostile]
    return np.asarray(np.take_along_axis(chosen, nearest, axis=0).mean(axis=0))


def mix_neighbours(updates: Floats, hostile: int) -> Floats:
    """Replaces each update with the mean of its m − f nearest, itself included."""
    kept = len(updates) - hostile
    mixing = np.zeros((len(updates), len(updates)))
    np.put_along_axis(mixing, squared_distances(updates).argsort(axis=1)[:, :kept], 1 / kept, 1)
    return mixing @ updates


def nnm(updates: Floats, context: Context) -> Floats:
    """Runs nearest-neighbour mixing (Allouah et al., 2023), and then Multi-Krum."""
    return multi_krum(mix_neighbours(updates, context.hostile), context).update


def caf(updates: Floats, context: Context) -> Aggregate:
    """Lowers the weights along the direction of most variance, again and again, and keeps those
    that left the least (CAF: Allouah, Guerraoui and Stephan, 2025). The eigenvectors here are
    exact."""
    gram = updates @ updates.T
    weights = best = np.ones(len(updates))
    least = np.inf
    while weights.sum() > len(updates) - 2 * context.hostile:
        fractions = weights / weights.sum()
        to_mean = gram @ fractions
        centred = gram - to_mean - to_mean[:, None] + fractions @ to_mean
        values, vectors = np.linalg.eigh(centred * np.sqrt(np.outer(fractions, fractions)))
        if values[-1] < least:
            best, least = weights, values[-1]
        cuts = (centred @ (np.sqrt(fractions) * vectors[:, -1])) ** 2
        if not (deepest := cuts[weights > 0].max()) > 0:
            break
        weights = weights * np.maximum(1 - cuts / deepest, 0)
    return _weighted(updates, best)


PlaintextRule = Callable[[Floats, Context], Floats | Aggregate]


def rejecting(base: PlaintextRule, *, by_error: bool, by_loss: bool) -> PlaintextRule:
    """Makes Fang et al.'s ERR, LFR or Union. The rule runs `base` without the f updates that do
    most harm on the server's validation examples: to the error rate, to the loss, or f for each."""

    def rule(updates: Floats, context: Context) -> Aggregate:
        hostile, count = context.hostile, len(updates)

        def combined(kept: Floats) -> Floats:
            # Lower f where too few updates are left for the base rule.
            fewer = replace(context, hostile=max(0, min(hostile, (len(kept) - 3) // 2)))
            return Aggregate.of(base(kept, fewer)).update

        without = [combined(np.delete(updates, i, axis=0)) for i in range(count)]
        error, loss = np.array([context.validate(update) for update in without]).T
        order = context.rng.permutation(count)  # error rates often tie
        removed: set[int] = set()
        for used, measure in ((by_error, error), (by_loss, loss)):
            if used:
                removed.update(order[np.argsort(measure[order], kind="stable")[:hostile]].tolist())
        flagged = sorted(removed)
        return Aggregate(combined(np.delete(updates, flagged, axis=0)), flagged)

    return rule


def _by_coordinate(updates: Floats) -> Floats:
    """Returns each coordinate's values as a sorted row, as rows sort far faster than columns."""
    rows = updates.T.copy()
    rows.sort(axis=1)
    return rows


def _require(updates: Floats, least: int, what: str) -> None:
    if len(updates) < least:
        raise InputError(f"{what} = {least} updates, not {len(updates)}: lower hostile_clients")


def _lowest(updates: Floats, scores: Floats, count: int) -> Aggregate:
    """Averages the `count` updates with the lowest scores."""
    weights = np.zeros(len(updates))
    weights[np.argsort(scores, kind="stable")[:count]] = 1
    return _weighted(updates, weights)


def _weighted(updates: Floats, weights: Floats) -> Aggregate:
    """Takes the weighted mean, and flags the updates that have no weight."""
    fractions = weights / weights.sum()
    return Aggregate(fractions @ updates, np.flatnonzero(weights == 0).tolist(), fractions)
