"""The differential test: every rule's contract against its Python twin."""

from dataclasses import replace
from math import isqrt

import brownie
import numpy as np
import pytest

from examples.nearest_rule import nearest
from fl_chain.lab.geometry import unit
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.rules import RULES, Rule
from fl_chain.protocol.verdict import Cohort, Notes, Verdict
from tests import plain
from tests.contracts.table import builtin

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
    arguments, state = (
        (cohort.hostile, cohort.norms, cohort.sizes, cohort.measurements.pack_rows()),
        b"",
    )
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


def judge_with_notes(contract, cohort):
    measured = cohort.measurements
    (weights, step, flags), (common, notes) = builtin(
        contract.judgeWithNotes(
            (cohort.hostile, cohort.norms, cohort.sizes, measured.pack_rows()),
            (measured.headings, *measured.momentum),
            (cohort.notes.common, cohort.notes.clients),
        )
    )
    return Verdict(weights, step, dict(map(tuple, flags)), Notes(common, notes))


@pytest.mark.parametrize("norm_bits", NORM_BITS)
def test_spectral_equals_its_twin_over_rounds_with_absences(rng, norm_bits):
    contract = deploy("Spectral")
    for hostile in (0, 1, 3, 6):
        enrolled = max(3 * hostile + 2, 5)
        # The clock runs over in these rounds.
        memory = Memory(common=2**15 - 4)
        for _ in range(7):
            ids = sorted(rng.permutation(enrolled)[rng.integers(2) :].tolist())
            directions, cohort = random_cohort(rng, len(ids), hostile, norm_bits)
            last = plain.unit_directions(rng, 1, directions.shape[1])[0]
            momentum = int(rng.choice([0, 2**30 + 2**13, 2**40 - 2**16 + 2**14 - 1]))
            measurements = plain.measurements_of(directions, last, momentum)
            cohort = replace(cohort, measurements=measurements, notes=memory.notes_on(ids))
            verdict = RULES["spectral"].twin(cohort)
            assert judge_with_notes(contract, cohort) == verdict
            assert verdict.step <= sorted(cohort.norms)[-hostile - 1]
            memory = memory.after(ids, verdict.notes)


@pytest.mark.parametrize("groups", [[15, 5], [5, 5, 5, 5], [9, 4, 4, 3]])
def test_spectral_equals_its_twin_on_blocs_and_on_groups(rng, groups):
    vectors = (
        np.repeat(np.eye(len(groups), 40), groups, axis=0) + rng.normal(0, 0.01, (20, 40)) + 0.3
    )
    directions = np.rint(plain.UNIT * unit(vectors)).astype(np.int64)
    cohort = Cohort(
        6, [10**18] * 20, [1] * 20, plain.measurements_of(directions), Notes(0, [0] * 20)
    )
    assert judge_with_notes(deploy("Spectral"), cohort) == RULES["spectral"].twin(cohort)


def test_multi_krum_equals_plain_solidity_and_plain_integers(rng):
    contract, reference = deploy("MultiKrum"), deploy("Plain")
    for norm_bits in NORM_BITS:
        directions, cohort = random_cohort(rng, 11, 3, norm_bits)
        _, _, flags = judge(contract, cohort)
        assert sorted(flags) == plain.krum_outliers(directions, cohort.norms, 3)
        for position, score in flags.items():
            exact = reference.krumScore(cohort.measurements.pack_rows(), cohort.norms, position, 3)
            assert score == isqrt(exact // 6) // plain.UNIT
