import hashlib

import numpy as np
import pytest
import safetensors.numpy

from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.protocol.model import Layout, Model

NORM = {"weight": np.zeros(3), "mean": np.array([0.0, 5]), "variance": np.array([4.0, 9])}
STATISTICS = Layout(statistics={"variance": "mean"})


def test_a_model_moves_its_floats_and_keeps_the_rest():
    weight = np.arange(6, dtype=np.float32).reshape(2, 3).T
    tensors = {"weight": weight, "tied": weight, "count": np.array(5), "mask": np.array([-np.inf])}
    tensors["gain"] = np.array(60_000, np.float16)
    model = Model.of(tensors, Layout(frozen=["mask"], ties={"tied": "weight"}))
    assert (model.dimension, model.hash) == (7, hashlib.sha256(model.data).digest())

    loaded = safetensors.numpy.load(Model(model.data).moved_by(np.r_[1e9, np.ones(6)]).data)
    assert loaded["weight"].tolist() == loaded["tied"].tolist() == [[1, 4], [2, 5], [3, 6]]
    assert [loaded[name].tolist() for name in ("count", "gain", "mask")] == [5, 65_504, [-np.inf]]
    assert model.update_to(loaded).tolist() == [5504, 1, 1, 1, 1, 1, 1]


def test_no_step_takes_a_variance_to_zero_or_below(rng):
    model = Model.of(NORM, STATISTICS)
    for size in np.logspace(-3, 9, 50):
        model = model.moved_by(rng.normal(0, size, model.dimension))
        assert (model.tensors["variance"] > 0).all()
        assert np.isfinite(model.vector).all()


def moved_to(model, means, deviations):
    """The means and deviations after an update that asks for these."""
    trained = model.tensors | {"mean": np.array(means), "variance": np.square(deviations)}
    tensors = model.moved_by(model.update_to(trained)).tensors
    return [*tensors["mean"], *np.sqrt(tensors["variance"])]


def test_a_statistic_moves_freely_in_the_first_round_and_then_within_bounds():
    first, far = Model.of(NORM, STATISTICS), ([-100.0, 100], [1e-3, 1e3])
    assert moved_to(first, *far) == pytest.approx([-100, 100, 1e-3, 1e3])
    later = first.moved_by(np.array([0, 0, 0, 0, 1.0, 0, 0]))
    assert moved_to(later, *far) == pytest.approx([-2.25 / 2, 10 + 2.75 / 2, 1, 6], abs=0.01)


def test_a_pull_that_overshoots_zero_does_not_lower_a_deviation():
    model = Model.of(NORM, STATISTICS).moved_by(np.array([0, 0, 0, 0, 1.0, 0, 0]))
    to_zero = model.update_to(model.tensors | {"variance": np.zeros(2)})
    assert model.moved_by(2.1 * to_zero).tensors["variance"] == pytest.approx(1.21 * np.r_[4, 9])


@pytest.mark.parametrize("kept", [0.9, 0.35])
def test_statistics_in_raw_units_settle_as_fast_as_without_bounds(kept):
    """`kept` is what a round leaves of the old statistics: that of one batch, and of ten."""
    means, variances = np.array([2000, 37, 0, -1e5]), np.array([100, 0.25, 1e-4, 1e8])
    tensors = {"mean": np.zeros(4), "variance": np.ones(4), "weight": np.zeros(1)}
    model = Model.of(tensors, STATISTICS)
    for _ in range(30):
        tensors = {
            "mean": kept * tensors["mean"] + (1 - kept) * means,
            "variance": kept * tensors["variance"] + (1 - kept) * variances,
            "weight": tensors["weight"] + 1,
        }
        model = model.moved_by(model.update_to(tensors))
        for name, tensor in tensors.items():
            assert model.tensors[name] == pytest.approx(tensor)


@pytest.mark.parametrize("units", [1, 1e6])
@pytest.mark.parametrize("rate", [1e-5, 10])
def test_statistics_weigh_as_much_as_the_weights_whatever_the_units_and_the_rate(units, rate):
    start = NORM | {"variance": NORM["variance"] * units**2}
    model = Model.of(start, STATISTICS).moved_by(np.array([0, 0, 0, 0, rate, 0, 0]))
    deviations = np.sqrt(start["variance"])
    moves = deviations / 4  # within the bound on a round's move
    trained = model.tensors | {"mean": start["mean"] + moves, "variance": (deviations + moves) ** 2}
    update = model.update_to(trained)
    assert np.linalg.norm(update) == pytest.approx(rate / 4, rel=0.05)
    for name, tensor in model.moved_by(update).tensors.items():
        assert tensor == pytest.approx(trained[name])


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        (r"weight has shape \(4,\), but the federation's \(3,\)", {"weight": np.zeros(4)}),
        ("has an extra tensor bias", {"bias": np.zeros(4)}),
        ("diverged, and weight is not finite", {"weight": np.array([0, np.nan, 0])}),
        ("variance is not finite", {"variance": np.array([1.0, -1])}),
    ],
)
def test_a_trained_model_that_does_not_fit_names_the_tensor(cause, change):
    with pytest.raises(UnusableUpdate, match=cause):
        Model.of(NORM, STATISTICS).update_to(NORM | change)


@pytest.mark.parametrize(
    ("cause", "tensor"),
    [("NaN", np.array([np.nan])), ("real numbers", np.array([1j])), ("not 0", np.array([1]))],
)
def test_a_first_model_that_cannot_train_is_refused(cause, tensor):
    with pytest.raises(InputError, match=cause):
        Model.of({"weight": tensor})
