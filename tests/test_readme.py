"""Runs what the README's code blocks show, and checks what comes of it.

Each shell line and each Python block must have a check here, so a new one fails until it gets one.
Commands run as written, with two exceptions. `make` would rebuild the environment and run this
suite within itself, so it only prints its plan, which is checked. `fl-chain leakage probe` takes
minutes, so it gets fewer rounds and federations. The `pip install` lines of the README's text are
run by tests/installed.
"""

import csv
import io
import json
import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import urllib.request
from contextlib import chdir, redirect_stdout
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from eth_account import Account

import fl_chain
from examples.crashes import check as tutorial_check
from tests.commands import command
from tools.artifacts import ROOT

BIN = Path(sys.executable).parent
# Each check by its shell line, or by a phrase that only one Python block has.
CHECKS = {}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def lines_of(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
    return [" ".join(words) for words in lines if words]


LINES = [line for block in blocks("README.md", "sh") for line in lines_of(block)]
PROGRAMS = blocks("README.md", "python")


def checks(shown):
    return lambda check: CHECKS.setdefault(shown, check)


class Shell:
    """Runs lines in one folder, each only once, with values in place of their placeholders."""

    def __init__(self, folder):
        self.folder, self._said = folder, {}

    def words(self, line, **values):
        return [str(values.get(word.removeprefix("runs/"), word)) for word in line.split()]

    def fl_chain(self, line, **values):
        program, *arguments = words = tuple(self.words(line, **values))
        if words not in self._said:
            with chdir(self.folder):
                status, self._said[words] = command(*arguments)
            assert (program, status) == ("fl-chain", 0), self._said.pop(words)
        return self._said[words]

    def saved(self, said):
        return self.folder / re.search(r"saved in (.*)", said)[1]

    def summary(self, line):
        return json.loads((self.saved(self.fl_chain(line)) / "summary.json").read_text())

    @property
    def run(self):
        """A folder for `runs/RUN`."""
        return self.saved(self.fl_chain(CNN))


def in_checkout(line, *more, **options):
    program, *arguments = line.split()
    words = [BIN / program if (BIN / program).exists() else program, *arguments, *more]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def plan_of(line):
    outside = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    return in_checkout(line, "--dry-run", "--no-print-directory", env=outside).replace("\\\n", "")


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("readme"))


def test_every_check_is_of_something_that_the_readme_shows():
    assert set(re.findall(r"^```(.+)", (ROOT / "README.md").read_text(), re.M)) == {"sh", "python"}
    assert [c for c in CHECKS if c not in LINES and not any(c in code for code in PROGRAMS)] == []


@pytest.mark.parametrize("line", LINES)
def test_a_command_does_what_the_readme_says(line, shell):
    assert line in CHECKS, "this command of the README needs a check"
    CHECKS[line](line, shell)


@pytest.mark.parametrize("code", PROGRAMS, ids=range(len(PROGRAMS)))
def test_a_program_does_what_the_readme_says(code, tmp_path, monkeypatch):
    found = [check for shown, check in CHECKS.items() if shown in code]
    assert len(found) == 1, "this program of the README needs one check"
    monkeypatch.chdir(tmp_path)

    def run(**names):
        exec(code, names)
        return names

    found[0](run, monkeypatch)


@checks("make run")
def ends_in_the_round_script(line, _):
    last = plan_of(line).splitlines()[-1].removeprefix(".venv/bin/")
    assert CHECKS[last] is beats_the_source_paper_under_attack


@checks("make test-quick")
def runs_all_but_the_slow_tests(line, _):
    assert re.search(r'/pytest --numprocesses [^/]* -m "not slow"$', plan_of(line).splitlines()[-1])


@checks("make test")
def is_what_ci_runs(line, _):
    plan = plan_of(line)
    for part in ("ruff check", "ruff format --check", "mypy", "solhint", "--network ganache"):
        assert part in plan
    assert re.search(r"/pytest --numprocesses \w+( --maxprocesses \d+)?$", plan.splitlines()[-1])
    assert line in (ROOT / ".ci/run").read_text().splitlines()


@checks("brownie run scripts/round.py")
def beats_the_source_paper_under_attack(line, shell):
    folder = ROOT / re.search(r"saved in (.*)", in_checkout(line))[1]
    summary = json.loads((folder / "summary.json").read_text())
    shutil.move(folder, shell.folder / "round")
    assert (summary["accuracy"] > 0.965, len(summary["attackers"])) == (True, 6)
    assert all(set(r["flagged"]) >= set(summary["attackers"]) for r in summary["rounds"])


@checks("brownie console")
def plays_the_docs_round_by_hand(line, _):
    page = (ROOT / "docs/contract.md").read_text()
    code = re.search(r"## A round by hand.*?```python\n(.*?)```", page, re.DOTALL)[1]
    said = in_checkout(line, input=code + "quit()\n")
    assert ("Error" in said, "COMMITTED" in said) == (False, True)


CNN = "fl-chain simulate --set model=cnn --set attack.name=sign-flip --set rounds=5"


@checks(CNN)
def flags_the_attackers_and_learns(line, shell):
    summary = shell.summary(line)
    assert [r["flagged"] for r in summary["rounds"]] == [summary["attackers"]] * 5
    assert (summary["accuracy"] > 0.95, len(summary["attackers"])) == (True, 6)


@checks("fl-chain explore runs/RUN")
def serves_the_rounds(line, shell):
    program, *arguments = shell.words(line, RUN=shell.run)
    words = [BIN / program, *arguments, "--port=0"]  # any that is free
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", said) for said in server.stdout)
            with urllib.request.urlopen(next(filter(None, found))[0] + "/round/5") as response:
                page = response.read().decode().rpartition("</header>")[2]
        finally:
            server.send_signal(signal.SIGINT)
    assert (shell.summary(CNN)["model_hash"] in page, "flagged" in page) == (True, True)


@checks("fl-chain audit runs/RUN")
def passes_every_round(line, shell):
    said = shell.fl_chain(line, RUN=shell.run)
    for part in ("5 rounds, 5 models", "5 verdicts by the rule", "was committed in round 5"):
        assert part in said
    assert said.endswith("audit passed\n")


@checks("fl-chain predict runs/RUN FILE")
def names_the_digits(line, shell):
    test = fl_chain.load_data("mnist").test
    images, labels = zip(*(test[n] for n in range(200)), strict=True)
    np.savez(file := shell.folder / "digits.npz", x=np.stack(images))
    rows = csv.DictReader(io.StringIO(shell.fl_chain(line, RUN=shell.run, FILE=file)))
    assert np.mean([int(r["prediction"]) == y for r, y in zip(rows, labels, strict=True)]) > 0.9


@checks("fl-chain simulate --set distances=sealed --set privacy.epsilon=8")
def learns_within_the_budget_in_sealed_rounds(line, shell):
    summary = shell.summary(line)
    assert (summary["accuracy"] > 0.9, 7.5 < summary["rounds"][-1]["epsilon"] <= 8) == (True, True)
    with fl_chain.restore_chain(shell.saved(shell.fl_chain(line))) as contract:
        assert contract.kind.sealed


@checks("fl-chain leakage probe")
def finds_that_public_distances_name_a_records_holder(line, shell):
    said = shell.fl_chain(f"{line} --federations=2 --set rounds=1 --json")
    figures = {(f["question"], f["party"], f["attack"]): f for f in json.loads(said)["figures"]}
    holder = figures["holder", "one client and an edge, or public", "distances"]
    assert holder["value"] > 3 * holder["chance"]


@checks("fl-chain simulate --set watermark.owners=3 --set rounds=30")
def marks_the_model_and_the_docs_commands_prove_it(line, shell):
    first, verify, claim, check, removal = lines_of(blocks("docs/watermarks.md", "sh")[0])
    assert first == f"{line} --out runs/marked"
    said, summary = shell.fl_chain(line), shell.summary(line)
    shutil.copytree(shell.saved(said), shell.folder / "runs/marked")
    assert ("3 of 3 watermarks verify" in said, summary["accuracy"] > 0.97) == (True, True)
    assert re.search(r"round +5/30.*\nthe weakest mark ", said)
    assert not {c for r in summary["rounds"] for c in r["flagged"]} & set(summary["owners"])

    owners = re.findall(r"client (\d+): .*, verified", shell.fl_chain(verify))
    assert list(map(int, owners)) == summary["owners"]
    revealed = re.search(r"triggers 0 to (\d+) of 256", shell.fl_chain(claim, OWNER=owners[0]))
    assert int(revealed[1]) < 128
    assert "the earliest claim that holds is claim.json" in shell.fl_chain(check)
    left = dict(re.findall(r"\| ([^|]+?) +\|.*\| +(\d) of 3 +\|", shell.fl_chain(removal)))
    attempts = ("keep 30%", "8 bits", "fine-tuning", "distillation")
    assert [left[attempt] for attempt in attempts] == ["3", "3", "3", "0"]
    assert (shell.folder / "runs/marked/removal.png").read_bytes().startswith(b"\x89PNG")


@checks("fl-chain simulate --set leakage.kappa=10 --set leakage.channel=white")
def learns_from_noised_data(line, shell):
    summary = shell.summary(line)
    assert {r["leakage"] for r in summary["rounds"]} == {10}
    assert 0.75 < summary["accuracy"] < 0.9


@checks("fl-chain sweep --grid attack.name=ipm,alie --grid rule=spectral,median --set rounds=5")
def tabulates_each_attack_under_each_rule(line, shell):
    with (shell.saved(shell.fl_chain(line)) / "results.csv").open() as file:
        found = {(r["attack.name"], r["rule"]): float(r["accuracy"]) for r in csv.DictReader(file)}
    assert set(found) == set(product(["ipm", "alie"], ["spectral", "median"]))
    assert len(set(found.values())) > 2
    assert min(found["ipm", "spectral"], found["alie", "spectral"]) > 0.92


@checks("examples/consortium/run.sh")
def reaches_the_simulations_model(line, shell):
    said = in_checkout(line, env=os.environ | {"TMPDIR": str(shell.folder)}, timeout=600)
    folder = Path(re.search("its own rows, in (.*)", said)[1])
    expected = json.loads((folder / "simulation/summary.json").read_text())["model_hash"]
    assert f"models: 5, stopped; the latest is {expected}" in said
    assert stat.S_IMODE((folder / "keys/edge1.json").stat().st_mode) == 0o600
    assert Account.decrypt((folder / "keys/edge1.json").read_text(), "only-an-example")
    assert "6 sites agreed on the schema" in said

    # The tutorial's check reads what deploy.sh leaves, for any table of two classes.
    with chdir(folder), redirect_stdout(io.StringIO()) as printed:
        tutorial_check.main()
    aucs = re.findall(r"auc (\S+) in status, (\S+) pooled", printed.getvalue())
    assert [abs(float(shown) - float(pooled)) < 0.005 for shown, pooled in aucs] == [True, True]


@checks("fl_chain.LocalFederation(")
def flags_the_long_update(run, _):
    names = run()
    result, updates = names["result"], names["updates"]
    assert result.flagged == [7]
    assert result.update == pytest.approx(result.weights @ updates, abs=1e-4)


@checks('load_data("sites/*.csv"')
def learns_from_a_file_for_each_site(run, _):
    header, *rows = (ROOT / "examples/tabular/breast_cancer.csv").read_text().splitlines()
    Path("sites").mkdir()
    for site in range(6):
        lines = [header.replace("diagnosis", "outcome"), *rows[site::6]]
        Path(f"sites/{site}.csv").write_text("\n".join(lines))
    shutil.copy("sites/0.csv", "new_patients.csv")
    names = run()
    assert (names["run"].clients, names["run"].auc > 0.97) == (6, True)
    assert 1 <= names["run"].best_round <= 10
    with Path("new_patients.csv").open() as file:
        outcomes = [row["outcome"] for row in csv.DictReader(file)]
    assert (np.array(names["predictions"]["prediction"].to_pylist()) == outcomes).mean() > 0.9


@checks("get_peft_model(")
def trains_only_the_adapter(run, monkeypatch):
    """A tiny model of the same architecture stands in for the download."""
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 16, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    made = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda _: GPT2LMHeadModel(made))
    texts = [dict.fromkeys(["input_ids", "labels"], torch.arange(n, n + 8)) for n in range(8)]
    done = run(fl_chain=fl_chain, sites=[texts] * 3, test=texts)["run"]
    assert done.perplexity < 0.9 * done.rounds[0].perplexity
    assert all("lora" in name for name, p in done.model.named_parameters() if p.requires_grad)
