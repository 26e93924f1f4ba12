"""`privacy.epsilon` on one site, and in whole simulations."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fl_chain import InputError, RoundFailed
from fl_chain.experiments.batch import RESULTS, run_all
from fl_chain.learning.privacy.clipping import Clipper
from fl_chain.learning.secret_noise import secret_sample
from fl_chain.learning.sites import local_update
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.training.datasets import Datasets
from fl_chain.training.protections import protect
from fl_chain.training.workload import build_workload
from tests.commands import command, settings
from tests.learning.toys import CLIENTS, blobs, mapped, train

BUDGET = {"privacy.epsilon": 8, "train.batch": 43}


def linear():
    return nn.Linear(6, 4)


def run(make=linear, *data, **given):
    return train(make, *data, **BUDGET | given)


def one_site(make, dataset, account=None, **given):
    parsed = SimulationSettings.of(BUDGET, given)
    workload = build_workload(parsed, make, Datasets([dataset], None))
    return protect(workload.sites[0], workload, parsed, None, None, account).private, workload.first


class Padded(nn.Linear):
    """Has many parameters that no example reaches, and a buffer."""

    def __init__(self):
        super().__init__(6, 4)
        self.unused = nn.Parameter(torch.zeros(40_000))
        self.register_buffer("constant", torch.ones(3))


class Watched(Dataset):
    def __init__(self, dataset):
        self.dataset, self.reads = dataset, []

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.dataset[index]


@pytest.mark.parametrize("batch", [1, 16, 1000])
def test_the_update_has_the_noise_that_was_charged_and_public_values_do_not_repeat_it(batch):
    """With a batch of 1, a third of the samples are empty."""
    site, model = one_site(Padded, blobs(48, 0), **{"train.batch": batch, "privacy.clip": 3})
    first, second = (local_update(site, model, 0, 0, 0) for _ in range(2))
    noise, rate, _ = site.account.history[0]
    steps = sum(entry.steps for entry in site.account.history) / 2
    assert (rate, steps) == (min(batch / 48, 1), max(48 // batch, 1))
    assert first.std() == pytest.approx(0.1 * 3 * noise * steps**0.5 / (48 * rate), rel=0.03)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04


def test_samples_are_poisson_and_follow_no_seed():
    samples = []
    for _ in range(2000):
        torch.default_generator.manual_seed(0)
        samples.append(secret_sample(100, 0.2))
    sizes = np.array([len(sample) for sample in samples])
    assert (sizes.mean(), sizes.var()) == (pytest.approx(20, abs=0.6), pytest.approx(16, abs=3.5))
    assert (torch.cat(samples).bincount() - 400).abs().max() < 120
    assert secret_sample(5, 1).tolist() == [0, 1, 2, 3, 4]


def test_training_reads_a_poisson_sample_and_not_each_example_once():
    site, model = one_site(linear, data := Watched(blobs(430, 0)))
    site.train(model, 1)
    data.reads.clear()
    site.train(model, 2)
    counts = np.bincount(data.reads, minlength=430)
    assert (counts == 0).mean() == pytest.approx(0.9**10, abs=0.14)
    assert counts.mean() == pytest.approx(1, abs=0.3)


def test_a_kill_between_the_charge_and_the_use_is_paid_for(tmp_path, monkeypatch):
    path = tmp_path / "privacy.json"
    site, model = one_site(linear, CLIENTS[0], path)

    def killed(*_):
        shutil.copy(path, tmp_path / "at the kill")
        raise KeyboardInterrupt

    monkeypatch.setattr(Clipper, "add_clipped", killed)
    with pytest.raises(KeyboardInterrupt):
        site.train(model, 1)
    account = one_site(linear, CLIENTS[0], tmp_path / "at the kill")[0].account
    assert (account.rounds, account.history[0].steps) == (1, 3)


def test_nothing_is_sampled_if_the_charge_cannot_be_stored(tmp_path, monkeypatch):
    site, model = one_site(linear, CLIENTS[0], tmp_path / "taken/privacy.json")
    (tmp_path / "taken").touch()
    monkeypatch.setattr(Clipper, "add_clipped", lambda *_: pytest.fail("it trained"))
    with pytest.raises(InputError, match="FileExistsError"):
        local_update(site, model, 0, 0, 0)


def test_a_bad_target_fails_before_any_charge_whether_or_not_it_would_be_sampled():
    inputs, targets = blobs(500, 0).tensors
    targets[-1] = 9
    site, model = one_site(linear, (inputs, targets), **{"train.steps": 1})
    with pytest.raises(InputError, match="has the class 9"):
        site.train(model, 1)
    assert site.account.rounds == 0


def test_a_run_learns_under_the_filter_and_reports_its_epsilon(tmp_path, capsys):
    attack = {"name": "label-flip", "fraction": 0.25}
    done = run(private=True, out=tmp_path, progress=True, attack=attack, **{"train.rate": 0.5})
    spent = [r["epsilon"] for r in json.loads((tmp_path / "summary.json").read_text())["rounds"]]
    assert spent == sorted(set(spent)) == [record.epsilon for record in done.rounds]
    assert 7.5 < spent[-1] <= 8
    assert f"epsilon {spent[-1]:.2f}" in capsys.readouterr().out
    assert done.accuracy > 0.8


@pytest.mark.parametrize(
    ("make", "change", "given"),
    [
        (linear, None, {"train.optimiser": "adam", "train.rate": 0.1}),
        (lambda: linear().bfloat16(), None, {}),
        (lambda: linear().double(), None, {"train.momentum": 0.5}),
        (lambda: nn.Sequential(nn.GroupNorm(1, 6), nn.Dropout(0.1), linear()), None, {}),
        (lambda: nn.Linear(6, 1), lambda x, y: (x, y < 2), {"task": "classification"}),
        (linear, lambda x, y: (x, torch.eye(4)[y]), {"train.loss": "cross-entropy"}),
        (linear, None, {"invited": 6, "rounds": 4}),
        (linear, None, {"watermark.owners": 1, "watermark.strength": 0.3}),
    ],
)
def test_other_models_and_settings_learn_within_the_budget(make, change, given):
    data = mapped(change) if change else ()
    done = run(make, *data, **{"rounds": 3, "train.rate": 0.5} | given)
    assert done.accuracy > 0.7
    assert done.rounds[-1].epsilon <= 8


def test_a_finished_run_goes_on_only_with_a_larger_budget(tmp_path):
    first = run(out=tmp_path, rounds=2)
    with pytest.raises(RoundFailed, match=r"budget is spent.*larger privacy\.epsilon"):
        run(out=tmp_path, rounds=3, resume=True)
    for changed in ({"privacy.epsilon": None}, {"privacy.delta": 1e-3}):
        with pytest.raises(InputError, match="may change only"):
            run(out=tmp_path, rounds=3, resume=True, **changed)
    longer = run(out=tmp_path, rounds=3, resume=True, **{"privacy.epsilon": 10})
    assert first.rounds[-1].epsilon + 1 < longer.rounds[-1].epsilon <= 10


def test_a_deleted_or_an_old_account_is_no_new_budget(tmp_path):
    path = tmp_path / "secrets/privacy-3.json"
    run(out=tmp_path, rounds=1)
    old = path.read_bytes()
    run(out=tmp_path, rounds=2, resume=True, **{"privacy.epsilon": 12})
    for cheat, covered in ((lambda: path.write_bytes(old), 1), (path.unlink, 0)):
        cheat()
        with pytest.raises(InputError, match=f"covers {covered} rounds, but .* taken part in 2"):
            run(out=tmp_path, rounds=3, resume=True, **{"privacy.epsilon": 12})


class Remembers(nn.Linear):
    def __init__(self, remember):
        super().__init__(6, 4)
        self.register_buffer("mean", torch.zeros(6), persistent=False)
        self.remember = remember

    def forward(self, x):
        self.remember(self, x)
        return super().forward(x)


class Flower:
    fit = get_parameters = lambda *_: []


@pytest.mark.parametrize(
    ("cause", "make", "given"),
    [
        ("BatchNorm1d '1'.*use GroupNorm", lambda: nn.Sequential(linear(), nn.BatchNorm1d(4)), {}),
        ("writes to its mean", lambda: Remembers(lambda m, x: m.mean.lerp_(x.mean(0), 0.1)), {}),
        ("writes to its last", lambda: Remembers(lambda m, x: setattr(m, "last", x + 0)), {}),
        ("use train.loss", linear, {"train": lambda model, dataset: None}),
        ("Flower client", linear, {"clients": [Flower()] * 8}),
        ("Flower client", linear, {"flower.client": "app:client_fn"}),
        ("leave out ray", linear, {"ray": "127.0.0.1:1"}),
        ("set only one", linear, {"leakage.kappa": 5}),
        ("use spread", linear, {"watermark.method": "mixed"}),
        ("greater than 0", linear, {"privacy.epsilon": 0}),
        ("no noise gives", linear, {"privacy.epsilon": 1e-4}),
        ("less than 1", linear, {"privacy.delta": 1}),
    ],
)
def test_what_cannot_be_covered_is_refused_with_the_remedy(cause, make, given):
    with pytest.raises(InputError, match=cause):
        run(make, **given)


@pytest.mark.parametrize(
    ("outputs", "targets", "given"),
    [
        (1, lambda y: y % 2, {}),
        (1, lambda y: y / 3, {}),
        (4, lambda y: torch.eye(4)[y], {"task": "classification"}),
        (4, lambda y: 1 - torch.eye(4)[y], {"train.loss": "cross-entropy"}),
    ],
)
def test_one_examples_target_may_not_choose_the_loss_of_all(outputs, targets, given):
    inputs, labels = CLIENTS[0].tensors
    with pytest.raises(InputError, match=r"choose the loss: set train\.loss"):
        one_site(lambda: nn.Linear(6, outputs), TensorDataset(inputs, targets(labels)), **given)


def test_a_delta_alone_does_not_pass_for_privacy():
    with pytest.raises(InputError, match=r"does nothing without privacy\.epsilon"):
        SimulationSettings.of({"privacy.delta": 1e-5})


def test_a_summary_from_before_the_setting_resumes(tmp_path, idx_folder):
    out, given = tmp_path / "run", settings(data__source=idx_folder, private=False, clients=6)
    command("simulate", "--out", out, *given, *settings(rounds=1))
    summary = json.loads((out / "summary.json").read_text())
    summary["settings"] = {k: v for k, v in summary["settings"].items() if "privacy." not in k}
    del summary["rounds"][0]["epsilon"]
    (out / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match=r"has privacy\.epsilon=None, not 8"):
        command("simulate", "--out", out, "--resume", *settings(privacy__epsilon=8))
    assert "round 2/2" in command("simulate", "--out", out, "--resume", *settings(rounds=2))[1]


def test_a_sweeps_journal_from_before_the_setting_is_reused(tmp_path):
    wanted = SimulationSettings.of({"private": False})
    entry = {"format": 1, "settings": wanted.model_dump(exclude={"privacy"}), "accuracy": 0.123}
    (tmp_path / RESULTS).write_text(json.dumps(entry) + "\n")
    assert run_all([wanted], tmp_path)[0].accuracy == 0.123
