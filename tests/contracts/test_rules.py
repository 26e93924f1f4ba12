"""The differential test: every rule's contract against its Python twin."""

from math import isqrt

import brownie
import numpy as np
import pytest

from examples.nearest_rule import nearest
from fl_chain.protocol.rules import RULES, Rule
from fl_chain.protocol.verdict import Cohort
from tests import plain

# Add a rule of your own here.
TESTED = RULES | {"nearest": Rule("Nearest", nearest)}
NORM_BITS = [(1, 96), (96, 96), (1, 1), (59, 61), (60, 60.1)]


def deploy(name):
    return getattr(brownie, name).deploy({"from": brownie.accounts[0]})


def random_cohort(rng, count, hostile, norm_bits):
    """A crowd of any tightness, in any dimension, with a minority that copies or opposes."""
    dimension = int(rng.choice([1, 2, 12, 100]))
    vectors = rng.standard_normal((count, dimension)) + rng.choice([0, 1, 100])
    minority = rng.permutation(count)[: rng.integers(hostile + 1)]
    vectors[minority] = rng.choice([-1, 1]) * vectors[minority if rng.random() < 0.5 else 0]
    # Any length that the federation accepts.
    lengths = plain.UNIT + rng.choice([-32_000, 0, 0, 32_000], count)
    vectors *= (lengths / np.linalg.norm(vectors, axis=1))[:, None]
    directions = np.rint(vectors).astype(np.int64)
    norms = [int(2 ** rng.uniform(*norm_bits)) - 1 for _ in range(count)]
    sizes = rng.integers(1, 2**32, count).tolist()
    return directions, Cohort(hostile, norms, sizes, plain.measurements_of(directions))


def judge(contract, cohort):
    arguments, state = (cohort.hostile, cohort.norms, cohort.sizes, cohort.measurements.pack()), b""
    while True:
        state, (weights, step, flags) = contract.judge(arguments, state)
        if not bytes(state):
            return list(weights), step, dict(map(tuple, flags))


@pytest.mark.parametrize("name", TESTED)
def test_a_rule_equals_its_twin(rng, name):
    rule = TESTED[name]
    contract = deploy(rule.contract)
    assert contract.name() == name
    for norm_bits in NORM_BITS * (16 if name == "spectral" else 4):
        hostile = int(rng.integers(6))
        assert max(hostile + 3, contract.minClients(hostile)) == rule.min_clients(hostile)
        count = rule.min_clients(hostile) + int(rng.integers(9))
        _, cohort = random_cohort(rng, count, hostile, norm_bits)
        twin = rule.twin(cohort)
        assert judge(contract, cohort) == (twin.weights, twin.step, twin.flags)
        assert sum(weight > 0 for weight in twin.weights) >= hostile + 3


def test_multi_krum_equals_plain_solidity_and_plain_integers(rng):
    contract, reference = deploy("MultiKrum"), deploy("Plain")
    for norm_bits in NORM_BITS:
        directions, cohort = random_cohort(rng, 11, 3, norm_bits)
        _, _, flags = judge(contract, cohort)
        assert sorted(flags) == plain.krum_outliers(directions, cohort.norms, 3)
        for position, score in flags.items():
            exact = reference.krumScore(cohort.measurements.pack(), cohort.norms, position, 3)
            assert score == isqrt(exact // 6) // plain.UNIT
