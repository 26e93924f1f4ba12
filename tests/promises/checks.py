import numpy as np

from fl_chain.protocol.encoding import encode
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.spectral import spectral
from fl_chain.protocol.verdict import Cohort
from tests import plain


def assert_exact(federation, result, updates, rule="spectral", sizes=None, norms=None):
    """The contract's distances and weights, and the opened sum, equal plain integer arithmetic on
    the accepted clients' encoded updates. `norms` holds those that clients misdeclared."""
    log, hostile = result.log, federation.thresholds.hostile
    accepted = [c for c in range(len(updates)) if c not in result.absent + result.rejected]
    encoded = [encode(updates[client]) for client in accepted]
    directions = np.array([e.direction for e in encoded])
    declared = [(norms or {}).get(c, e.norm) for c, e in zip(accepted, encoded, strict=True)]

    measured = log.measurements.keep([log.cohort.index(client) for client in accepted])
    course = _course(federation, result)
    expected = plain.measurements_of(directions, course.direction, course.momentum)
    assert measured.course.tolist() == expected.course.tolist()
    assert measured.squared_distances.tolist() == expected.squared_distances.tolist()
    assert measured.squared_norms.tolist() == expected.squared_norms.tolist()

    if rule == "spectral":  # its twin, on distances worked out here
        notes = _memory_before(federation, result).notes_on(accepted)
        verdict = spectral(Cohort(hostile, declared, [1] * len(accepted), expected, notes))
        outliers, proportions, step = sorted(verdict.flags), verdict.weights, verdict.step
    else:
        outliers = [] if rule == "mean" else plain.krum_outliers(directions, declared, hostile)
        shares = [sizes[c] if sizes else int(i not in outliers) for i, c in enumerate(accepted)]
        longest = 2 * sorted(declared)[-hostile - 1] if rule == "multi-krum" else max(declared)
        proportions = [
            share * min(norm, longest) for share, norm in zip(shares, declared, strict=True)
        ]
        step = sum(proportions) // sum(shares)
    assert result.flagged == [accepted[i] for i in outliers]
    weights = plain.floored(proportions, hostile)
    by_client = dict(zip(accepted, weights, strict=True))
    assert list(log.weights.integers) == [by_client.get(c, 0) for c in range(len(updates))]
    assert log.weights.step == step
    assert plain.meets_floor(weights, hostile)

    total = np.array(weights, object) @ plain.as_integers(directions)
    assert result.integer_sum.tolist() == total.tolist()
    assert federation.contract.status().model_hash.hex() == result.model_hash


def _course(federation, result):
    """As an edge that played the round has it."""
    states = (edge.state for edge in federation.edges if edge.state.status.round == result.round)
    return next(state.trajectory.course for state in states if state.trajectory)


def _memory_before(federation, result):
    if federation.contract.kind.sealed:
        return result.log.verdict.key.memory
    memory = Memory()
    for past in map(federation.contract.past, range(1, result.round)):
        memory = federation.contract.log(past).memory_after(past.seating, memory)
    return memory
