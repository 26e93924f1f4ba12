"""The parts of `leakage probe`: the round that it plays, the views, the probes and the scoring."""

import gc
import types
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fl_chain.config.recipe import Recipe
from fl_chain.experiments.probing.federation import ProbedFederation, probed_workload
from fl_chain.experiments.probing.rounds import ProbedRound, Referee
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
from fl_chain.protocol.encoding import UNIT, encode
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.rules import RULES
from fl_chain.protocol.server_step import Course
from fl_chain.protocol.verdict import Notes
from fl_chain.simulation.settings import SimulationSettings

ATTACKERS = [2, 7, 11]
SITES = [client for client in range(12) if client not in ATTACKERS]
SIZES = [40, 900, 300, 120, 10, 500, 2000, 300, 70, 800, 250, 600]


def referee_of(rule="spectral"):
    return Referee(RULES[rule], 3, SIZES)


def round_of(updates, referee=None, course=None):
    honest = {site: updates[site] for site in SITES}
    return ProbedRound(referee or referee_of(), course or Course(), honest, ATTACKERS)


def uploads(updates):
    return [encode(updates[client]) for client in ATTACKERS]


def play(updates, referee=None, course=None):
    return round_of(updates, referee, course).play(uploads(updates))


def course_along(step):
    """With momentum: a slope of 1, and at most half of the last step."""
    return Course(encode(step).direction, momentum=2**14 << 16 | 2**13)


@pytest.fixture
def updates(rng):
    rows = 1 + rng.standard_normal((12, 300))
    rows[5] *= 30
    return rows


@pytest.mark.parametrize("rule", RULES)
def test_probed_rounds_are_the_twins_bit_for_bit(updates, rng, rule):
    referee, notes, course, flagged = referee_of(rule), Notes(), Course(), []
    for commits in range(6):
        round_ = round_of(updates, referee, course)
        view = round_.play(uploads(updates)).sealed
        list(round_.replay(np.float32(updates[:3]), np.ones(3), np.float32(-2 * updates[6:8]), 900))
        context = Context(3, sizes=SIZES, notes=notes, course=course)
        expected = twin.aggregate(RULES[rule], updates, context)
        assert view.flagged == expected.flagged
        assert np.array_equal(view.change, expected.update)
        assert np.array_equal(view.weight_fractions, expected.weight_fractions[ATTACKERS])
        assert referee.memory.notes_on(range(12)) == expected.notes
        flagged.append(5 in view.flagged)
        notes, course = expected.notes, course_along(expected.update)
        updates = 1 + rng.standard_normal(updates.shape)
        updates[5] *= 30 if commits < 3 else 1
    assert flagged[:4] == [rule != "mean"] * 4
    if rule == "spectral":
        assert flagged[4], "its strikes outlast its long updates"


def test_an_aborted_round_leaves_the_memory_as_it_was(updates):
    play(updates, referee := referee_of())
    before, honest = referee.memory, {site: updates[site] for site in SITES[:5]}
    round_ = ProbedRound(referee, Course(), honest, ATTACKERS)
    assert round_.play(Unmixer(ATTACKERS, SITES, 300).uploads()).sealed.change is None
    assert referee.memory == before
    assert before.by_client


def test_a_replay_shows_what_sending_the_probe_would(updates, rng):
    carriers, probes = np.float32(updates[ATTACKERS]), np.float32(rng.normal(size=(4, 300)))
    leans, course = np.array([1, -0.5, 0]), course_along(updates[0] + probes.sum(0))
    play(updates, referee := referee_of())
    before, round_ = replace(referee), round_of(updates, referee, course)
    round_.play(uploads(-updates))
    for probe, replayed in zip(probes, round_.replay(carriers, leans, probes, 25), strict=True):
        sent = carriers + leans[:, None] * probe
        updates[ATTACKERS] = 25 * sent / np.linalg.norm(sent, axis=1, keepdims=True)
        played = play(updates, replace(before), course)
        assert replayed.sealed.flagged == played.sealed.flagged
        assert replayed.scores == pytest.approx(played.scores, rel=1e-3)
        assert replayed.cosines(7) == pytest.approx(played.cosines(7), abs=1e-5)
        headings = [np.array(view.measurements.headings) / UNIT**2 for view in (replayed, played)]
        assert headings[0] == pytest.approx(headings[1], abs=1e-5)
        assert replayed.sealed.change == pytest.approx(played.sealed.change, abs=0.01)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [(None, None), ("equal", [1] * 8), (list(range(11, 19)), list(range(11, 19)))],
)
def test_sizes_are_the_counts_of_records_kept_unless_they_are_set(idx_folder, sizes, expected):
    given = {"data.source": str(idx_folder), "data.split": "dirichlet:1", "clients": 8}
    settings = SimulationSettings.of(given | {"rule": "mean", "sizes": sizes})
    workload = probed_workload(settings)
    counts = [len(dataset) for dataset in workload.datasets]
    most = max(counts) - 1
    federation = ProbedFederation(settings, workload, 2, records=most, absent=0, sought=6)
    sent = [encode(np.ones(workload.first.dimension))] * 2
    view = federation.round(federation.start).play(sent)
    sizes = np.array(expected or np.minimum(counts, most))
    # The crowd floor may cap the largest, so only the smallest are compared.
    small = np.argsort(sizes)[:3]
    weights = np.array([view.sealed.weights_by_size[client] for client in small])
    assert weights / weights.sum() == pytest.approx(sizes[small] / sizes[small].sum(), abs=1e-3)


@pytest.mark.parametrize("rule", RULES)
def test_the_attackers_expect_the_weights_that_sizes_give(rule):
    view = play(np.eye(12), referee_of(rule))
    weights = np.array([view.weight_fractions[site] for site in SITES])
    found = HonestSum.of(view.sealed, np.eye(12)[ATTACKERS], SITES)
    assert found.fractions == pytest.approx(weights / weights.sum())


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
    round_ = federation.round(federation.start)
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


@pytest.mark.parametrize(("lean", "rounds"), [(0.3, 8), (0.5, 1)], ids=["trio", "pair"])
@pytest.mark.parametrize("classes", [3, 0])
def test_colluders_get_the_site_that_lies_along_their_probe_flagged(rng, lean, rounds, classes):
    """Each of three classes, or records, has an axis, and one site that leans a little along it."""
    attackers, sites, leaning = list(range(6)), list(range(6, 20)), [2, 7, 12]
    axes, labels = torch.eye(3, 2000), [2, 0, 1] if classes else [0, 1, 2]
    sought = Records(axes, torch.tensor(labels))
    attack = FlagAttack(types.SimpleNamespace(sites=sites, classes=classes, sought=sought), 3)
    layer = types.SimpleNamespace(as_direction=lambda matrix: matrix.numpy().ravel())
    probes = (
        types.SimpleNamespace(plain=Gradients(axes, torch.ones(3, 1))),
        ClassProbes(axes, axes[:classes], None),
    )
    referee = Referee(RULES["spectral"], 6, [1] * 20)
    for commits in range(rounds):
        common, *own = np.float32(rng.standard_normal((21, 2000)) / 2000**0.5)
        updates = 0.4 * common + 0.92 * np.array(own[6:])
        updates[leaning] += lean * axes.numpy()
        updates *= rng.uniform(0.9, 1.1, (14, 1)) / np.linalg.norm(updates, axis=1, keepdims=True)
        plan = Plan(commits, layer, Cover(0.4 * common, np.array(own[:6]), 1), *probes)
        round_ = ProbedRound(referee, Course(), dict(zip(sites, updates, strict=True)), attackers)
        assert not round_.play(list(map(encode, plan.cover.directions()))).sealed.flagged
        plays = round_.replay(*attack.formation(plan), attack.probes(plan), 1)
        for question, view in enumerate(plays):
            attack.observe(question, view.sealed)
    guesses = attack.guesses()
    assert holders_named(guesses.holders, np.array(leaning)[labels]).scores.tolist() == [1, 1, 1]
    assert guesses.classes.argmax(1).tolist() == leaning[:classes]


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
