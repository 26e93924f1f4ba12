"""The parts of `leakage probe`: the round that it plays, the views, the probes and the scoring."""

import gc
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fl_chain.config.recipe import Recipe
from fl_chain.experiments.probing.federation import ProbedFederation, probed_workload
from fl_chain.experiments.probing.rounds import ProbedRound
from fl_chain.experiments.probing.scoring import Figure, Trials, correlations, holders_named
from fl_chain.lab import twin
from fl_chain.lab.defence import Context
from fl_chain.lab.probes.attacks import FlagAttack
from fl_chain.lab.probes.differences import HonestSum, class_scores, holder_scores
from fl_chain.lab.probes.planning import ClassProbes, Cover, Plan
from fl_chain.lab.probes.unmixing import Unmixer
from fl_chain.lab.probes.views import Records
from fl_chain.lab.probes.whitening import Gradients, Layer
from fl_chain.learning.examples import DatasetExamples
from fl_chain.learning.first_model import pack_first_model
from fl_chain.learning.learner import Learner
from fl_chain.protocol.encoding import encode
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.rules import RULES
from fl_chain.simulation.settings import SimulationSettings

ATTACKERS = [2, 7, 11]
SITES = [client for client in range(12) if client not in ATTACKERS]


def round_of(updates, rule="spectral"):
    return ProbedRound(RULES[rule], 3, {site: updates[site] for site in SITES}, ATTACKERS)


def play(updates, rule="spectral"):
    return round_of(updates, rule).play([encode(updates[client]) for client in ATTACKERS])


@pytest.fixture
def updates(rng):
    rows = 1 + rng.standard_normal((12, 300))
    rows[5] *= 30
    return rows


@pytest.mark.parametrize("rule", RULES)
def test_a_probed_round_is_the_twins_bit_for_bit(updates, rule):
    view, expected = play(updates, rule), twin.aggregate(RULES[rule], updates, Context(3))
    assert view.sealed.flagged == expected.flagged
    assert (5 in expected.flagged) == (rule != "mean")
    assert np.array_equal(view.sealed.change, expected.update)
    assert np.array_equal(view.sealed.weight_fractions, expected.weight_fractions[ATTACKERS])


def test_a_replay_shows_what_sending_the_probe_would(updates, rng):
    carriers, probes = np.float32(updates[ATTACKERS]), np.float32(rng.normal(size=(4, 300)))
    for probe, replayed in zip(probes, round_of(updates).replay(carriers, probes, 25), strict=True):
        sent = carriers + probe
        updates[ATTACKERS] = 25 * sent / np.linalg.norm(sent, axis=1, keepdims=True)
        played = play(updates)
        assert replayed.sealed.flagged == played.sealed.flagged
        assert replayed.cosines(7) == pytest.approx(played.cosines(7), abs=1e-5)
        assert replayed.sealed.change == pytest.approx(played.sealed.change, abs=0.01)


def test_the_attackers_take_their_own_part_out_of_the_sum(updates):
    view = play(updates)
    directions = updates / np.linalg.norm(updates, axis=1, keepdims=True)
    weights = np.array([view.weight_fractions[site] for site in SITES])
    found = HonestSum.of(view.sealed, directions[ATTACKERS], SITES)
    honest = view.sealed.step * weights @ directions[SITES] / weights.sum()
    assert view.sealed.weight_fractions.min() > 0
    assert found.update == pytest.approx(honest, abs=1e-4)
    assert np.array_equal(found.fractions > 0, weights > 0)


def reachable(*roots):
    """Every object that these refer to, at any depth, short of code."""
    seen, waiting = {}, list(roots)
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and not isinstance(item, type | types.ModuleType):
            seen[id(item)] = item
            is_function = isinstance(item, types.FunctionType)
            waiting += (item.__closure__ or ()) if is_function else gc.get_referents(item)
    return list(seen.values())


def test_an_attacker_can_reach_nothing_beyond_its_view(idx_folder):
    settings = SimulationSettings.of({"data.source": str(idx_folder), "clients": 8})
    workload = probed_workload(settings)
    federation = ProbedFederation(settings, workload, 2, records=None, absent=0, sought=6)
    round_ = federation.round(workload.first, 0)
    view = round_.play([encode(np.ones(workload.first.dimension))] * 2)
    secrets = {id(item) for item in [round_, federation, workload.learner, *round_.honest.values()]}
    secrets |= {id(sent.direction) for sent in round_.honest.values()}

    assert secrets & set(map(id, reachable(round_)))
    assert not secrets & set(map(id, reachable(view, federation.knowledge)))
    assert any(isinstance(item, Measurements) for item in reachable(view))
    assert not any(isinstance(item, Measurements) for item in reachable(view.sealed))

    def rows(inputs):
        return {row.numpy().tobytes() for row in inputs}

    knowledge = federation.knowledge
    held = [rows(workload.datasets[site][:][0]) for site in knowledge.sites]
    known = [knowledge.similar, *(stand_in.records for stand_in in knowledge.stand_ins)]
    assert not rows(Records.joined(known).inputs) & set().union(*held)
    for index, holder in enumerate(federation.holders):
        assert rows(knowledge.sought.inputs[[index]]) <= held[holder]


@pytest.mark.parametrize("dimension", [1, 6, 13])
def test_unmixing_reads_six_coordinates_a_round_exactly(rng, dimension):
    round_ = round_of(rng.standard_normal((12, dimension)))
    attack, rounds = Unmixer(ATTACKERS, SITES, dimension), 0
    while not attack.is_done:
        attack.observe(view := round_.play(attack.uploads()))
        rounds += 1
    assert (rounds, view.sealed.rejected) == (-(-dimension // 6), ATTACKERS)
    for site in SITES:
        assert np.array_equal(attack.directions[site], round_.honest[site].direction)


@pytest.mark.parametrize("bias", [True, False])
def test_a_layers_gradients_are_what_one_step_of_training_adds(bias):
    torch.manual_seed(0)
    layers = nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 9, bias), nn.ReLU(True), nn.Linear(9, 3)
    learner = Learner(nn.Sequential(*layers), Recipe(rate=0.5, device="cpu"))
    records = Records(torch.randn(10, 5), torch.arange(10) % 3)
    examples = DatasetExamples(TensorDataset(records.inputs, records.targets), "it")
    model = pack_first_model(learner, None).model
    update = learner.train(model, examples, 1)
    layer = Layer(learner, model, records)
    part = layer.part_of(update)
    assert part.shape == (9, 4 + bias)
    assert torch.allclose(part, layer.gradients(model, records).total() * 0.5 / 10, atol=1e-6)
    assert layer.as_direction(part) @ update == pytest.approx(float(part.norm()), rel=1e-5)


def test_differences_see_through_noise_that_lasts(rng):
    """Site i misses round i. The noise is ten times the trace, but hardly changes."""
    fractions = (1 - np.eye(12, 6)) / (1 - np.eye(12, 6)).sum(1, keepdims=True)
    holders = np.arange(300) % 6
    noise = 2 * rng.normal(size=(900, 1)) + 0.02 * rng.normal(size=(900, 12))
    traces, controls = map(torch.from_numpy, (fractions.T[holders] + noise[:300], noise[300:]))
    scores = holder_scores(traces, torch.ones(300, 12), controls, fractions)
    assert holders_named(scores, holders).scores.mean() > 0.9

    held = rng.uniform(size=(4, 6))
    assert correlations(class_scores(fractions @ held.T, fractions), held).scores.min() > 0.9


def test_colluders_get_the_site_that_lies_along_their_probe_flagged(rng):
    """Each of three classes has an axis, and one site that leans a little along it."""
    attackers, sites, leaning = list(range(6)), list(range(6, 20)), [2, 7, 12]
    axes = torch.eye(3, 2000)
    knowledge = types.SimpleNamespace(sites=sites, classes=3)
    attack, layer = FlagAttack(knowledge, 0), types.SimpleNamespace(as_direction=np.asarray)
    records, classes = (
        types.SimpleNamespace(plain=Gradients(axes, axes)),
        ClassProbes(axes, axes, None),
    )
    for commits in range(8):
        common, *own = np.float32(rng.standard_normal((21, 2000)) / 2000**0.5)
        updates = 0.4 * common + 0.92 * np.array(own[6:])
        updates[leaning] += 0.3 * axes.numpy()
        updates *= rng.uniform(0.9, 1.1, (14, 1)) / np.linalg.norm(updates, axis=1, keepdims=True)
        plan = Plan(commits, layer, Cover(0.4 * common, np.array(own[:6]), 1), records, classes)
        round_ = ProbedRound(
            RULES["spectral"], 6, dict(zip(sites, updates, strict=True)), attackers
        )
        for question, view in enumerate(
            round_.replay(attack.carriers(plan), attack.probes(plan), 1)
        ):
            attack.observe(plan, question, view.sealed)
    assert holders_named(attack.guesses().classes, np.array(leaning)).scores.tolist() == [1, 1, 1]


def test_scoring_gives_a_blind_guess_chance():
    named = holders_named(np.array([[0, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]]), np.array([1, 1, 1]))
    assert (named.scores.tolist(), named.chance) == ([0.25, 0.5, 0], 0.25)
    guesses, truths = (
        np.array([[1, 1, 1], [3, 2, 1], [1, 2, 3]]),
        np.array([[1, 2, 3]] * 2 + [[1] * 3]),
    )
    assert correlations(guesses, truths).scores == pytest.approx([0, -1])


def test_the_error_is_that_between_federations_unless_the_trials_give_more():
    def error(*federations):
        return Figure.of("", "", "", [Trials(np.array(f), 0) for f in federations]).error

    assert error([0.0] * 50, [1.0] * 50) == pytest.approx(0.5)
    assert error([0.0, 1.0] * 25, [0.0, 1.0] * 25) == pytest.approx(0.05, abs=0.001)
