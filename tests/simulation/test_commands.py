"""The commands as users type them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fl_chain
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.simulation.training_run import Options, simulate_from
from tools.artifacts import ROOT, SHIPPED, compile_artifacts


def run(program, *arguments, cwd=ROOT, **options):
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False, **options)


def summary_of(done, cwd):
    assert done.returncode == 0, done.stdout + done.stderr
    folder = cwd / re.search(r"saved in (.*)", done.stdout)[1]
    return folder, json.loads((folder / "summary.json").read_text())


def test_the_round_script_runs_on_ganache_and_its_chain_comes_back_on_anvil(tmp_path, idx_folder):
    settings = [f"out={tmp_path / 'run'}", f"data.source={idx_folder}", "clients=7", "rounds=2"]
    settings += ["data.split=dirichlet:0.02"]
    done = run("brownie", "run", "scripts/round.py", "main", *settings, "--network", "ganache")
    folder, summary = summary_of(done, ROOT)
    assert "Launching 'ganache" in done.stdout
    assert summary["rounds"][0]["absent"], "a client without examples must make deadlines pass"
    with fl_chain.restore_chain(folder) as contract:
        assert contract.status().model_hash.hex() == summary["model_hash"]


def test_simulate_trains_the_cnn_from_a_settings_file(tmp_path, idx_folder):
    text = f'clients = 6\nmodel = "cnn"\n[data]\nsource = "{idx_folder.name}"\n[train]\nbatch = 8'
    (tmp_path / "run.toml").write_text(text)
    done = run("fl-chain", "simulate", "run.toml", "--set", "rounds=3", cwd=tmp_path)
    folder, summary = summary_of(done, tmp_path)
    assert folder.parent == tmp_path / "runs"
    assert (len(summary["rounds"]), summary["accuracy"] > 0.9) == (3, True)


def test_simulate_takes_a_model_and_data_from_the_users_module(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def model(): return torch.nn.Linear(2, 2)\n"
        "def data(): return [[(torch.eye(2)[i % 2], i % 2) for i in range(60)]] * 2\n"
    )
    settings = [
        "model=mine:model",
        "data.source=mine:data",
        "clients=3",
        "rounds=5",
        "train.rate=1",
    ]
    arguments = [word for setting in settings for word in ("--set", setting)]
    done = run("fl-chain", "simulate", *arguments, "--out", "[bold]x", cwd=tmp_path)
    assert summary_of(done, tmp_path)[1]["accuracy"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "edge=5"], "unknown setting 'edge': did you mean edges?"),
        (["missing.toml"], "cannot read missing.toml: No such file or directory"),
        (["--out", "tests"], "tests already exists and is not an empty folder: choose another"),
    ],
)
def test_an_error_is_one_line_and_a_failing_status(arguments, message):
    done = run("fl-chain", "simulate", *arguments)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", f"error: {message}\n")


def test_help_lists_every_setting_and_loads_nothing_heavy():
    done = run(
        "python",
        "-X",
        "importtime",
        "-c",
        "from fl_chain.cli import main; main()",
        "simulate",
        "--help",
    )
    assert not re.search(r"\| +(torch|numpy|web3)$", done.stderr, re.MULTILINE)
    assert [key for key in SimulationSettings().flat() if key not in done.stdout] == []


def test_the_shipped_artifacts_are_those_of_the_sources():
    shipped = {path.name: path.read_text() for path in SHIPPED.glob("*.json")}
    assert shipped == compile_artifacts(), "run `make artifacts`"


def test_the_tabular_example_killed_midway_resumes_to_the_same_model(tmp_path):
    command = [
        Path(sys.executable).with_name("fl-chain"),
        "simulate",
        ROOT / "examples/tabular/run.toml",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as killed:
        next(line for line in killed.stdout if line.startswith("round  3"))
        killed.kill()
    done = run("fl-chain", "simulate", "--resume", cwd=tmp_path)
    _, summary = summary_of(done, tmp_path)
    assert re.search("resuming after round [3-9]", done.stdout)
    settings = SimulationSettings.load(command[-1], ["private=false"])
    assert summary["model_hash"] == simulate_from(settings, Options()).model_hash
    assert (summary["accuracy"] > 0.9, summary["auc"] > 0.98) == (True, True)


def test_the_batchnorm_example_flags_its_attackers():
    done = run("python", "examples/batchnorm_cnn.py", 1)
    assert re.search(r"attackers (\[.+\]), flagged \1", done.stdout), done.stdout + done.stderr
    assert float(re.search(r"final accuracy (.*?)%", done.stdout)[1]) > 90
