import numpy as np
import pytest

from fl_chain.protocol.model import Layout, Model
from fl_chain.protocol.server_step import PLAIN, ServerStep, Trajectory

HALF = ServerStep(momentum=0.5)


def steps(step, aggregates):
    """How far a model moves in each round."""
    trajectory = Trajectory(Model.of({"weight": np.full(len(aggregates[0]), -1.0)}), step)
    moves = []
    for aggregate in aggregates:
        trajectory = trajectory.after(np.array(aggregate, float))
        moves.append(trajectory.model.vector - trajectory.previous.vector)
    return np.array(moves)


def test_the_plain_step_is_the_aggregate(rng):
    trajectory = Trajectory(model := Model.of({"weight": np.zeros(9, np.float32)}))
    for aggregate in rng.normal(1, 1, (4, 9)):
        trajectory, model = trajectory.after(aggregate), model.moved_by(aggregate)
        assert trajectory.model.hash == model.hash


@pytest.mark.parametrize("momentum", [0, 0.5, 0.9])
def test_on_a_steady_slope_it_is_a_heavy_ball_that_warms_up(momentum):
    expected = [2]
    for warmth in [0, 0.2, 0.4, 0.6, 0.8, *[1] * 24]:
        expected.append(2 + warmth * momentum * expected[-1])
    assert steps(ServerStep(momentum, rate=2), [[1]] * 30).ravel() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("aggregate", "step"),
    [([8, 1], [10, 1]), ([1, 1], [2, 1]), ([0, 1], [0, 1]), ([-3, 1], [-3, 1])],
)
def test_the_share_falls_as_the_aggregate_repeats_less_of_the_last_step(aggregate, step):
    assert steps(HALF, [*[[0, 0]] * 6, [4, 0], aggregate])[-1].tolist() == step


def test_a_model_that_stood_still_has_nothing_to_carry_on():
    assert steps(HALF, [[1], [1], [0], [1]]).ravel().tolist() == [1, 1, 0, 1]


def test_a_huge_step_that_a_poisoner_got_through_is_not_repeated(rng):
    aggregates = rng.normal(1, 1, (40, 5)) * 10.0 ** rng.integers(-3, 4, (40, 1))
    moves = steps(HALF, aggregates)
    assert not np.allclose(moves, aggregates)
    assert (np.linalg.norm(moves, axis=1) < 2.001 * np.linalg.norm(aggregates, axis=1)).all()


def test_statistics_and_untrained_tensors_get_neither_rate_nor_momentum():
    tensors = {"mean": np.zeros(1), "variance": np.ones(1), "weight": np.zeros(1)}
    tensors |= {"frozen": np.ones(1), "idle": np.ones(1), "count": np.array(3), "tied": np.zeros(1)}
    layout = Layout(["frozen"], {"tied": "weight"}, {"variance": "mean"})
    ends = []
    for step in (PLAIN, ServerStep(0.5, rate=2)):
        trajectory = Trajectory(Model.of(tensors, layout), step)
        for _ in range(3):
            now = trajectory.model.tensors
            trained = now | {name: now[name] + 0.25 for name in ("mean", "variance", "weight")}
            trajectory = trajectory.after(trajectory.model.update_to(trained))
        ends.append(trajectory.model)
    plain, fast = ends
    assert fast.layout == plain.layout
    for name, tensor in fast.tensors.items():
        assert tensor == pytest.approx(1.55 if name in ("weight", "tied") else plain.tensors[name])


def test_momentum_takes_no_positive_buffer_below_zero():
    trajectory = Trajectory(Model.of({"own_variance": np.ones(1), "weight": np.zeros(1)}), HALF)
    for _ in range(9):
        trajectory = trajectory.after(np.array([-0.8 * trajectory.model.vector[0], 1]))
        assert trajectory.model.vector[0] > 0
    assert trajectory.model.vector[1] > 11


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_bytes_are_those_of_python_floats_added_in_order(rng, dtype):
    before, now = rng.normal(size=(2, 5000)).astype(dtype)
    last = [a - b for a, b in zip(now.tolist(), before.tolist(), strict=True)]
    aggregate = 0.1 * np.array(last) + rng.normal(size=5000)
    update, along, length = [1.3 * value for value in aggregate.tolist()], 0.0, 0.0
    for g, d in zip(update, last, strict=True):
        along, length = along + g * d, length + d * d
    share = 0.7 * (along / length / (1 - 0.7))
    assert 0 < share < 0.7

    model, previous = Model.of({"weight": now}), Model.of({"weight": before})
    expected = model.moved_by(np.array([g + share * d for g, d in zip(update, last, strict=True)]))
    moved = Trajectory(model, ServerStep(0.7, 1.3), 9, previous).after(aggregate).model
    assert moved.data == expected.data


def test_an_absurd_rate_leaves_a_finite_model():
    trajectory = Trajectory(Model.of({"weight": np.zeros(2)}), ServerStep(0.5, 1e308))
    for sign in (1, -1, -1, 1, 1):
        trajectory = trajectory.after(np.array([9.0 * sign, 1]))
        assert np.isfinite(trajectory.model.vector).all()
