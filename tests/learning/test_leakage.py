import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from fl_chain import InputError, RoundFailed
from fl_chain.learning.leakage.bounds import Spectrum, dp_sgd_kappa
from fl_chain.learning.leakage.channel import Channel, secret_normal
from fl_chain.learning.leakage.noisy_site import Budget
from tests.commands import command, settings
from tests.learning.toys import CLIENTS, train

CHECK = Spectrum.of([4, 1, 0.25, 0.01])


@pytest.mark.parametrize(
    ("kappa", "sigma", "ratio"),
    [
        (0.5, 3.894143, 3.520812),
        (1, 1.466370, 1.541494),
        (2, 0.433320, 0.581977),
        (4, 0.082028, 0.156518),
    ],
)
def test_the_check_values(kappa, sigma, ratio):
    assert CHECK.white(kappa) / CHECK.variances == pytest.approx([ratio] * 4, abs=1e-6)
    assert CHECK.kappa(CHECK.white(kappa)) == pytest.approx(kappa)
    given = ["--eigenvalues", "4,1,0.25,0.01", "--json"]
    found = json.loads(command("leakage", "sigma", kappa, *given)[1])
    assert (found["sigma"], found["white_ratio"]) == pytest.approx((sigma, ratio), abs=1e-6)
    assert json.loads(command("leakage", "kappa", sigma, *given)[1])["kappa"] == pytest.approx(
        kappa, abs=1e-4
    )


def test_other_defences_in_the_same_unit(rng):
    assert dp_sgd_kappa(batch=64, clip=2, variance=8) == 16
    assert CHECK.averaged(4).kappa(1) == pytest.approx(CHECK.kappa(4))
    factor = rng.normal(size=(8, 8))
    whole = Spectrum.of(np.linalg.eigvalsh(covariance := factor @ factor.T))
    for _ in range(20):
        kept = rng.permutation(8)[:2]
        block = Spectrum.of(np.linalg.eigvalsh(covariance[np.ix_(kept, kept)]))
        assert block.kappa(1) <= whole.thinned(0.25).kappa(1) < whole.kappa(1)


def test_the_noise_is_standard_normal_and_no_seed_repeats_it():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(secret_normal(400_001))
    assert not torch.equal(*draws)
    moments = [draws[0].double().pow(power).mean().item() for power in (1, 2, 3, 4)]
    assert moments == pytest.approx([0, 1, 0, 3], abs=0.1)


@pytest.mark.parametrize("channel", ["natural", "white", "personalised"])
@pytest.mark.parametrize(("count", "rank"), [(4000, 100), (4000, 5), (40, 100), (6, 100)])
def test_on_gaussian_data_the_bound_is_met_and_no_estimator_beats_the_floor(
    rng, channel, count, rank
):
    """Also where the covariance is singular, and where examples are fewer than features."""
    kappa, factor = 8, rng.normal(size=(rank, 100)) / np.arange(1, rank + 1)[:, None]
    weights = torch.linspace(1, 9, 100) if channel == "personalised" else None
    rows = torch.from_numpy(rng.normal(size=(count, rank)) @ factor).float()
    fitted = Budget(kappa, channel, weights).fit(rows)

    root = fitted.coloured(torch.eye(100)).double().numpy()
    data, noise = factor.T @ factor, root.T @ root
    information = (np.linalg.slogdet(data + noise)[1] - np.linalg.slogdet(noise)[1]) / 2
    assert np.linalg.eigvalsh(noise).min() > 0
    assert (0.6 * kappa if (count, rank) == (4000, 100) else 0) < information <= kappa

    fresh = torch.from_numpy(rng.normal(size=(5000, rank)) @ factor).float()
    best = fitted.noised(fresh).numpy() @ np.linalg.solve(data + noise, data)
    truth = Spectrum.of(np.linalg.eigvalsh(data).clip(0))
    assert (
        np.square(best - fresh.numpy()).mean()
        >= truth.error_floor(kappa)
        >= truth.entropy_floor(kappa)
    )


def test_large_images_need_no_square_matrix():
    channel = Channel.fit(torch.rand(40, 3 * 224 * 224), 10, white=True)
    assert channel.basis.shape == (3 * 224 * 224, 19)
    assert channel.noised(torch.zeros(2, 3 * 224 * 224)).std() > 20


def linear():
    return nn.Linear(6, 4)


def test_each_example_is_noised_once_and_that_copy_outlives_a_restart(tmp_path):
    seen = []

    def spy(model, dataset):
        seen.append(dataset.tensors[0].clone())
        nn.init.normal_(model.weight)

    given = {
        "clients": CLIENTS[:3],
        "train": spy,
        "leakage.kappa": 1,
        "out": tmp_path,
        "resume": True,
    }
    train(linear, rounds=2, **given)
    run = train(linear, rounds=3, **given)
    assert all(torch.equal(seen[0], later) for later in seen[::3])
    assert (seen[0] - CLIENTS[0].tensors[0]).std() > 1
    assert [record.leakage for record in run.rounds] == [1, 1, 1]
    stored = safetensors.torch.load_file(tmp_path / "secrets/leakage-0/noised.safetensors")
    assert torch.equal(stored["inputs"], seen[0])

    for name in ("summary.json", "model.safetensors", "previous.safetensors"):
        (tmp_path / name).unlink()
    with pytest.raises(
        InputError, match=r"another kappa, and a second copy would add to the 1 nats"
    ):
        train(linear, **given | {"leakage.kappa": 2})


def test_stored_noise_gives_the_same_model_and_new_noise_another(tmp_path):
    given = {"leakage.kappa": 3, "resume": True}
    train(linear, rounds=1, out=tmp_path / "a", **given)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    hashes = [train(linear, out=tmp_path / name, **given).model_hash for name in "abc"]
    assert hashes[0] == hashes[1] != hashes[2]


@pytest.mark.parametrize("leakage", [{"fresh": True}, {"channel": "parameters"}])
def test_fresh_noise_adds_up_and_the_budget_stops_the_client_across_restarts(tmp_path, leakage):
    given = {"leakage": leakage | {"kappa": 4, "budget": 12}, "out": tmp_path, "resume": True}
    run = train(linear, CLIENTS[:4], rounds=2, **given)
    assert [record.leakage for record in run.rounds] == [4, 8]
    with pytest.raises(
        RoundFailed, match=r"round 4 .* budget of 12 is spent: 3 uses have let out 12"
    ):
        train(linear, CLIENTS[:4], rounds=5, **given)


@pytest.mark.parametrize(
    ("cause", "leakage"),
    [
        ("does nothing without leakage.kappa", {"channel": "white"}),
        ("needs leakage.budget", {"kappa": 1, "fresh": True}),
        ("go together", {"kappa": 1, "channel": "personalized"}),
        ("must all be positive", {"kappa": 1, "channel": "personalised", "weights": [1, 0]}),
        (
            r"has shape \(2,\), but an input \(6,\)",
            {"kappa": 1, "channel": "personalised", "weights": "1,2"},
        ),
        ("greater than 0", {"kappa": 0}),
    ],
)
def test_a_bad_budget_names_the_cause(cause, leakage):
    with pytest.raises(InputError, match=cause):
        train(linear, leakage=leakage)


@pytest.mark.slow
def test_without_noise_every_attack_succeeds_and_with_it_none_does(tmp_path):
    given = ["leakage", "attack", "--json", "--out", tmp_path, *settings(clients=6)]
    bare = json.loads(command(*given, "--examples", 2)[1])
    single = {row["method"]: row["psnr"] for row in bare["attacks"] if row["target"] == "update"}
    assert (single["analytic"] > 30, min(single.values()) > 25, bare["psnr"] > 30) == (True,) * 3
    assert {row["target"] for row in bare["attacks"]} == {"update", "sum"}
    assert (tmp_path / "reconstructions.png").read_bytes().startswith(b"\x89PNG")

    gains = []
    for kappa in (2, 200):
        found = json.loads(
            command(*given, "--method=analytic", "--examples=200", *settings(leakage__kappa=kappa))[
                1
            ]
        )
        gains.append(found["attacks"][0]["psnr"] - found["attacks"][0]["baseline_psnr"])
    assert 0.2 < gains[0] < 1 < 5 < gains[1]


@pytest.mark.slow
def test_the_comparison_and_the_papers_curves_on_small_data(tmp_path, idx_folder):
    small = settings(data__source=idx_folder, clients=4, model="logistic")
    found = list(json.loads(command("leakage", "compare", *small, "--json")[1]).values())
    assert found[0] == pytest.approx(32)
    assert found[2] < found[1] >= found[3]
    report = command(
        "reproduce", "tan", *small, "--set=rounds=1", "--jobs=1", "--out", tmp_path / "tan"
    )[1]
    assert ("| DP-SGD | 0.5 |" in report, "| noised once |" in report, "| 0.0% |" in report) == (
        True,
        True,
        False,
    )
    assert len(list((tmp_path / "tan").glob("*.png"))) == 3
