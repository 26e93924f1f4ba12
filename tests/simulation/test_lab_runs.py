"""Attacks and plaintext rules in whole runs, sweeps, and the papers."""

import csv
import json

import numpy as np
import pytest

from fl_chain import InputError
from fl_chain.experiments.charts import write_csv
from fl_chain.experiments.papers import find_paper
from fl_chain.experiments.sweep import parse_grid, sweep
from fl_chain.lab.catalogue import ATTACKS, DEFENCES
from tests.simulation.test_commands import run
from tests.simulation.test_simulate import simulate


@pytest.mark.parametrize("attack", ATTACKS)
def test_every_attack_gives_the_same_run_in_plaintext_as_through_the_protocol(attack):
    settings = {"attack": {"name": attack, "fraction": 0.25}, "rounds": 1}
    private, plaintext = (simulate(private=flag, **settings).rounds[0] for flag in (True, False))
    assert private.gas > plaintext.gas == 0
    for name in ("model_hash", "flagged", "absent", "shares", "filtering", "backdoor"):
        assert getattr(private, name) == getattr(plaintext, name)
    assert private.model_hash != simulate(private=False, rounds=1).model_hash


@pytest.mark.parametrize(
    "rule", [*(name for name in DEFENCES if name != "mean"), "examples.own_lab:clipped_mean"]
)
def test_every_rule_but_fedavg_withstands_a_boosted_flip(rule):
    attack = {"name": "examples.own_lab:boosted_flip", "fraction": 0.125}
    settings = {"rounds": 4, "hostile_clients": 1, "train": {"batch": 16}}
    accuracy = simulate(private=False, rule=rule, attack=attack, **settings).accuracy
    assert (accuracy > 0.8) == (rule != "fedavg")


def test_a_backdoor_reports_its_success():
    settings = {"private": False, "attack": {"name": "backdoor", "fraction": 0.25}, "rounds": 6}
    rates = [simulate(rule=rule, **settings).rounds[-1].backdoor for rule in ("fedavg", "spectral")]
    assert rates[0] > rates[1] + 0.2


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("use none, absent, label-flip", {"attack": {"name": "noise"}}),
        ("a row for each attacker", {"attack": {"name": "builtins:id"}}),
        ("rule must give 180 values", {"rule": f"{__name__}:keeps_all", "private": False}),
        ("cannot run privately", {"rule": "bulyan"}),
        ("validates on examples", {"rule": "lfr", "private": False, "test": None}),
    ],
)
def test_a_bad_attack_or_rule_names_the_cause(cause, settings):
    with pytest.raises(InputError, match=cause):
        simulate(**settings)


def own_scores(model, dataset):
    return {"perplexity": 7.5, "size": float(sum(p.detach().norm() for p in model.parameters()))}


def test_a_sweep_tabulates_perplexity_and_a_users_own_scores(tmp_path):
    np.savez(data := tmp_path / "a.npz", x=np.eye(2).repeat(20, 0), y=np.arange(40) // 20)
    base = {"data.source": str(data), "model": "logistic", "clients": 3, "rounds": 1}
    base |= {"train.evaluate": f"{__name__}:own_scores"}
    given = [base], parse_grid(["train.rate=0.1,1"], None), tmp_path / "sweep", 1
    assert "| 0.1 | 7.5000 |" in sweep(*given)
    with (tmp_path / "sweep/results.csv").open() as file:
        slow, fast = csv.DictReader(file)
    assert (slow["perplexity"], slow["metrics.size"] != fast["metrics.size"]) == ("7.5", True)
    shown = sweep(*given, "metrics.size").partition("| 1 | ")[2].partition(" ")[0]
    assert float(shown) == pytest.approx(float(fast["metrics.size"]), abs=1e-4)
    with pytest.raises(InputError, match=r"no run has f1: .*metrics\.size"):
        sweep(*given, "f1")


def keeps_all(updates, context):
    return updates


def test_a_sweep_writes_its_grid_and_resumes(tmp_path, idx_folder):
    def command(rules):
        arguments = [
            "--set",
            f"data.source={idx_folder}",
            "--set",
            "clients=8",
            "--set",
            "rounds=2",
        ]
        arguments += ["--grid", f"rule={rules}", "--grid", "attack.name=none,ipm", "--seeds", "2"]
        done = run("fl-chain", "sweep", *arguments, "--out", tmp_path / "out")
        assert done.returncode == 0, done.stderr
        return done.stdout

    journal = tmp_path / "out" / "runs.jsonl"
    command("spectral")
    first, *rest = journal.read_text().splitlines(keepends=True)
    marked = json.dumps(json.loads(first) | {"seconds": 12345}) + "\n"
    journal.write_text(marked + "".join(rest)[:-20])

    assert "failed: bulyan needs 4f+3" in command("spectral,bulyan")
    assert len(journal.read_text().splitlines()) == 4
    with (tmp_path / "out" / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["seconds"] for row in rows].count("12345") == 1
    assert {(r["rule"], bool(r["accuracy"]), bool(r["error"])) for r in rows} == {
        ("spectral", True, False),
        ("bulyan", False, True),
    }
    assert len(rows) == 8
    assert (tmp_path / "out" / "heatmap.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("cause", "axes"),
    [
        ("something to vary", []),
        ("has rule twice", ["rule=mean", "Rule=krum"]),
        ("did you mean rule", ["rules=mean"]),
        ("attack.name cannot be 'nois'", ["attack.name=ipm,nois"]),
        ("cannot run privately", ["private=true", "rule=spectral,median"]),
        (
            "limit is 10,000",
            [f"{key}={','.join(map(str, range(101)))}" for key in ("seed", "rounds")],
        ),
    ],
)
def test_a_bad_grid_is_refused_before_anything_runs(tmp_path, cause, axes):
    with pytest.raises(InputError, match=cause):
        sweep([], parse_grid(axes, None), tmp_path / "out", 1)
    assert not (tmp_path / "out").exists()


def test_text_in_a_csv_is_never_a_formula(tmp_path):
    write_csv(tmp_path / "t.csv", [["=1+1", -1.5, "a,b"]])
    assert (tmp_path / "t.csv").read_text() == '\'=1+1,-1.5,"a,b"\n'


def test_chens_figures_on_small_data(tmp_path, idx_folder):
    small = {"data.source": str(idx_folder), "clients": 6, "rounds": 2, "model": "logistic"}
    report = find_paper("chen")([small], tmp_path / "out", 1)
    for number in range(3, 8):
        assert f"Figure {number}" in report
        assert (tmp_path / "out" / f"figure{number}.png").exists()
    with (tmp_path / "out" / "figure3.csv").open() as file:
        *_, (series, last_round, accuracy) = csv.reader(file)
    assert last_round == "2"
    assert f"| {series} | {float(accuracy):.1f} | 94.2 |" in report


def test_fangs_tables_on_small_data(tmp_path, idx_folder):
    small = {"data.source": str(idx_folder), "clients": 15, "hostile_clients": 3, "rounds": 10}
    report = find_paper("fang")([small], tmp_path / "out", 1)
    with (tmp_path / "out" / "errors.csv").open() as file:
        errors = {(rule, attack): error for rule, attack, error in csv.reader(file)}
    assert len(errors) == 1 + 15 + 3 + 7
    fallen = float(errors["trimmed-mean", "fang-trim"])
    assert f"{fallen:.2f} (0.52){'*' if abs(fallen - 0.52) > 0.05 else ' '}" in report
    with pytest.raises(InputError, match="choose chen, fang, tan"):
        find_paper("tan2")
