"""What the default rule remembers, on clients that descend quadratic losses of their own."""

import numpy as np
import pytest

from fl_chain.lab.catalogue import DEFENCES
from fl_chain.lab.defence import Context
from fl_chain.protocol.encoding import ONE
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.model import Model
from fl_chain.protocol.server_step import ServerStep, Trajectory
from fl_chain.protocol.spectral_notes import CLEAN, Common, Note

DIMENSION = 1500


class Federation:
    """The losses share an optimum but for a little of each client's own, and are slow to descend
    in some directions. So the updates agree at first, and are nearly unrelated later."""

    def __init__(self, rng, clients=20, hostile=6, step=ServerStep(0.5)):  # noqa: B008
        self.rng, self.hostile, self.memory = rng, hostile, Memory()
        self.rates = np.geomspace(0.05, 0.6, DIMENSION)
        self.optima = rng.standard_normal(DIMENSION) + rng.normal(0, 0.2, (clients, DIMENSION))
        self.at = Trajectory(Model.of({"w": np.zeros(DIMENSION)}), step)

    def play(self, factors=None, absent=()):
        """`factors` multiply some clients' updates."""
        updates = self.rates * (self.optima - self.at.model.vector)
        for client, factor in (factors or {}).items():
            updates[client] *= factor
        ids = [client for client in range(len(updates)) if client not in absent]
        context = Context(self.hostile, notes=self.memory.notes_on(ids), course=self.at.course)
        result = DEFENCES["spectral"](updates[ids], context)
        self.at, self.memory = self.at.after(result.update), self.memory.after(ids, result.notes)
        self.updates, self.weights = updates, dict(zip(ids, result.weight_fractions, strict=True))
        return [ids[row] for row in result.flagged]

    def note(self, client):
        return Note.unpack(self.memory.by_client[client], Common.unpack(self.memory.common).clock)


@pytest.mark.parametrize("step", [ServerStep(), ServerStep(0.5), ServerStep(0.9, rate=0.3)])
def test_it_knows_each_updates_pull_along_the_step_that_the_edges_take(rng, step):
    federation = Federation(rng, step=step)
    for _ in range(12):
        federation.play()
        taken = federation.at.model.vector - federation.at.previous.vector
        pulls = federation.updates @ taken / np.linalg.norm(taken)
        noted = [federation.note(client).pull / ONE for client in range(20)]
        assert noted == pytest.approx(pulls, abs=0.005 * np.linalg.norm(federation.updates[0]))


def test_honest_clients_are_never_flagged_and_keep_their_weights(rng):
    federation = Federation(rng)
    for _ in range(30):
        assert federation.play() == []
        assert min(federation.weights.values()) > 0.045


@pytest.mark.parametrize(("clients", "hostile"), [(5, 1), (9, 2), (20, 6)])
def test_sign_flippers_stay_flagged_once_their_updates_look_like_anyones(rng, clients, hostile):
    federation, flips = Federation(rng, clients, hostile), dict.fromkeys(range(hostile), -1)
    for _ in range(25):
        assert federation.play(flips) == list(flips)
    assert DEFENCES["spectral"](federation.updates, Context(hostile)).flagged == []


@pytest.mark.parametrize("when", [0, 3, 15])
@pytest.mark.parametrize("factor", [-1, -100, 100])
@pytest.mark.parametrize("odd", [1, 6])
@pytest.mark.parametrize("then_away", [False, True])
def test_one_odd_round_has_faded_within_five(rng, when, factor, odd, then_away):
    federation = Federation(rng)
    for _ in range(when):
        federation.play()
    federation.play(dict.fromkeys(range(odd), factor))
    for _ in range(4):
        assert federation.play(absent=range(odd * then_away)) == []
    assert federation.play() == []
    assert (federation.note(0).strikes, federation.note(0).standing) == (0, CLEAN)
    assert federation.weights[0] > 0.045


def test_a_client_that_mends_its_ways_gets_back_in(rng):
    federation = Federation(rng)
    for _ in range(15):
        federation.play({0: -1})
    flagged = [federation.play() for _ in range(30)]
    assert (flagged[0], flagged[12:]) == ([0], [[]] * 18)
    assert federation.weights[0] > 0.045


def test_noise_alone_keeps_nobody_out(rng):
    """A flagged client's noise is not in the step, so its curvature is as often wrong as right."""
    federation = Federation(rng, step=ServerStep())
    for _ in range(8):
        federation.play({0: -1})
    flagged = []
    for _ in range(60):
        federation.rates, federation.optima = 1e-4, rng.normal(0, 1e3, (20, DIMENSION))
        flagged.append(0 in federation.play())
    assert flagged[0]
    assert not any(flagged[40:])


def test_a_good_record_buys_no_flagrant_round(rng):
    federation = Federation(rng)
    for _ in range(10):
        federation.play()
    assert federation.play({0: 100}) == [0]


def test_a_newcomer_to_a_trained_model_is_no_outlier_though_its_update_is_long(rng):
    federation = Federation(rng)
    federation.optima = rng.standard_normal(DIMENSION) + rng.normal(0, 0.1, (20, DIMENSION))
    federation.optima[0] += rng.normal(0, 0.4, DIMENSION)
    for _ in range(20):
        federation.play(absent=[0])
    assert federation.play() == []
    lengths = np.linalg.norm(federation.updates, axis=1)
    assert lengths[0] > 3 * lengths[1:].max()


def test_noise_at_half_of_the_clients_does_not_stretch_the_others_updates(rng):
    """As when only some train with differential privacy."""
    updates = np.tile(rng.standard_normal(DIMENSION), (20, 1))
    signal = updates[0].copy()
    updates[:10] += rng.normal(0, 20, (10, DIMENSION))
    along = DEFENCES["spectral"](updates, Context(6)).update @ signal / (signal @ signal)
    assert 0.5 < along < 1.5
