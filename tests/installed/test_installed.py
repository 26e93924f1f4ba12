"""The package as a user installs it: in a new environment, away from the checkout, without brownie.
Flower's and MLflow's pins conflict with brownie's, so their tests run here too."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import distribution, version

import pytest

from tools.artifacts import ROOT


def call(*command, cwd):
    # pip compiles nothing here, so each module must keep its bytecode when first used. A path
    # to the checkout would hide the installed package.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": ""}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """An environment with torch alone, and a repository of the checkout's files as they are now."""
    home = tmp_path_factory.mktemp("home")
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if (ROOT / name).is_file():
            (home / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, home / "repository" / name)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "copy"]):
        call(*git, *arguments, cwd=home / "repository")
    call(sys.executable, "-m", "venv", "env", cwd=home)
    # Installing torch again would take longer than all the rest.
    (packages,) = home.glob("env/lib/*/site-packages")
    torch = distribution("torch")
    for name in {file.parts[0] for file in torch.files} - {".."}:
        (packages / name).symlink_to(torch.locate_file(name))
    yield home
    shutil.rmtree(home)


def install(home, *requirements):
    call("env/bin/pip", "uninstall", "--yes", "fl-chain", cwd=home)
    call("env/bin/pip", "install", "--no-compile", *requirements, cwd=home)


def accuracy(home, out, *arguments):
    call("env/bin/fl-chain", "simulate", *arguments, "--out", out, cwd=home)
    return json.loads((home / out / "summary.json").read_text())["accuracy"]


def test_a_built_wheel_simulates(home):
    call("env/bin/pip", "wheel", "--no-deps", "./repository", cwd=home)
    install(home, *home.glob("fl_chain-*.whl"))
    assert "brownie" not in call("env/bin/pip", "list", cwd=home)
    assert accuracy(home, "mnist", "--set", "rounds=1") > 0.8
    assert accuracy(home, "table", ROOT / "examples/tabular/run.toml", "--set", "rounds=3") > 0.9


def test_an_install_from_git_simulates_and_runs_flower_clients(home):
    install(home, f"git+{(home / 'repository').as_uri()}")
    packages = ["fl-chain[flower]", "pytest", f"scikit-learn=={version('scikit-learn')}"]
    call("env/bin/pip", "install", "--no-compile", *packages, cwd=home)
    example = shutil.copy(ROOT / "examples/flower_client.py", home)
    settings = [f"flower.client={example}:client_fn", "flower.config.learning-rate=0.3"]
    settings += ["clients=6", "rounds=5"]
    assert accuracy(home, "flower", *(f"--set={setting}" for setting in settings)) > 0.9
    assert "final accuracy 9" in call("env/bin/python", example, cwd=home)
    shutil.copytree(home / "repository/examples", home / "examples")
    tests = [shutil.copy(file, home) for file in ROOT.glob("tests/installed/with_flower*.py")]
    call("env/bin/pytest", *sorted(tests), cwd=home)


def test_the_extras_for_tracking_log_a_run(home):
    install(home, "./repository[mlflow,tensorboard]", "pytest")
    tests = shutil.copy(ROOT / "tests/installed/with_trackers.py", home)
    call("env/bin/pytest", tests, cwd=home)
