"""A released version's run folders, claims and sweeps open, whole, in the current code."""

import csv
import json
import re
import runpy
from pathlib import Path

import pytest
import solcx
import torch

import fl_chain
from fl_chain.learning.data.options import ReadOptions
from fl_chain.learning.data.source import read_unlabelled
from tests.commands import command
from tests.deployment.cluster import Programs
from tests.released import checks
from tests.released.pages import exploring
from tools.artifacts import ROOT

PRIVATE = ["plain", "tabular", "watermarked", "noised", "drawn", "multi-krum", "python"]
EVERY = [*PRIVATE, "plaintext"]


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def report(*arguments):
    status, text = command(*arguments, "--json")
    assert status == 0, text
    return json.loads(text)


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", PRIVATE)
def test_the_explorer_shows_every_round_and_a_replay_confirms_the_chain(stored, expected, name):
    folder = stored / "runs" / name
    summary = summary_of(folder)
    with Programs(stored) as programs, exploring(programs, folder) as explorer:
        overview = explorer.page("/")
        assert summary["model_hash"] in overview
        assert f"{summary['accuracy']:.2%}" in overview
        for entry in summary["rounds"]:
            page = explorer.page(f"/round/{entry['round']}")
            assert entry["model_hash"] in page
            _, *parts = re.split(r'id="client-(\d+)"', page)
            clients = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
            assert sorted(clients) == sorted(entry["invited"])
            for fate in ("flagged", "absent"):
                assert sorted(id_ for id_, row in clients.items() if fate in row) == entry[fate]
        checks.assert_shows_transactions(explorer, expected["runs"][name]["transactions"])
        verdict = explorer.printed("every event is as recorded|NOT confirmed.*")
        assert verdict == "every event is as recorded"
        assert verdict in explorer.page("/")


@pytest.mark.parametrize("name", PRIVATE)
def test_the_audit_passes_with_the_same_report(stored, expected, name):
    checks.assert_reports(report("audit", stored / "runs" / name), expected["runs"][name]["audit"])


def test_the_exported_sources_compile_to_the_code_that_was_deployed(stored, tmp_path):
    folder = stored / "runs/plain"
    assert command("sources", folder, "--out", tmp_path)[0] == 0
    entries = [json.loads(line) for line in (folder / "chain.jsonl").read_text().splitlines()[1:]]
    deployments = [entry["raw"] for entry in entries if entry["to"] is None]
    inputs = sorted(tmp_path.rglob("input.json"))
    assert len(inputs) == 4  # the federation, its roster, its watermarks and its rule
    for path in inputs:
        request = json.loads(path.read_text())
        metadata = json.loads(path.with_name("metadata.json").read_text())
        ((source, name),) = metadata["settings"]["compilationTarget"].items()
        request["settings"]["outputSelection"] = {source: {name: ["evm.bytecode.object"]}}
        output = solcx.compile_standard(request, solc_binary=ROOT / "tools/solc-v0.8.39")
        code = output["contracts"][source][name]["evm"]["bytecode"]["object"]
        assert code
        assert any(code in raw for raw in deployments), f"{name} was deployed with other code"


@pytest.mark.parametrize("name", EVERY)
def test_the_model_loads_into_the_users_module(stored, expected, name):
    path = stored / "runs" / name / "model.safetensors"
    checks.assert_answers(stored, path, expected["runs"][name]["model"])


@pytest.mark.parametrize("name", EVERY)
def test_a_run_predicts_as_the_users_module_does(stored, expected, copy, name, monkeypatch):
    monkeypatch.chdir(copy)
    Path("own_network.py").write_text("from user import network\nmake = lambda: network(4, 2)")
    folder, model = Path("runs", name), expected["runs"][name]["model"]
    schema, own = fl_chain.Schema.load(folder), ["--model", "own_network:make"] * (name == "python")
    data = {"tabular": "patients.csv", "watermarked": "noise.npz"}.get(name, "blobs.npz")
    _, *found = csv.reader(command("predict", folder, f"data/{data}", *own)[1].splitlines())
    source = read_unlabelled(Path("data", data), schema.columns, ReadOptions(), [])
    module = checks.loaded(stored, folder / "model.safetensors", model)
    outputs = module(torch.cat(list(schema.encode(source, []))))
    assert [row[1] for row in found] == schema.predictions(outputs)
    probabilities = torch.tensor([list(map(float, row[2:])) for row in found])
    torch.testing.assert_close(probabilities, outputs.softmax(1))


def test_the_schema_encodes_a_table_as_it_did(stored, expected):
    schema = fl_chain.Schema.load(stored / "runs/tabular")
    inputs = schema.inputs(stored / "data/patients.csv")[: len(expected["inputs"])]
    torch.testing.assert_close(inputs, torch.tensor(expected["inputs"]))
    assert list(schema.predictions(torch.eye(2))) == ["ill", "well"]


@pytest.mark.parametrize("name", EVERY)
def test_a_run_resumes_for_one_more_round(stored, expected, copy, name, monkeypatch):
    monkeypatch.chdir(copy)
    folder = Path("runs", name)
    before, count = summary_of(folder), len(summary_of(folder)["rounds"])
    if name == "python":
        given = {"edges": 3, "faulty_edges": 0, "rounds": count + 1}
        runpy.run_path("user.py")["train"](out=folder, resume=True, **given)
    else:
        assert command("simulate", "--resume", "--out", folder, f"--set=rounds={count + 1}")[0] == 0

    after = summary_of(folder)
    assert (after["settings"]["server.momentum"], after["settings"]["server.rate"]) == (0, 1)
    *earlier, new = after["rounds"]
    checks.assert_reports(earlier, before["rounds"])
    checks.assert_reports(after, {key: before[key] for key in ("attackers", "owners", "contract")})
    assert (new["round"], new["absent"]) == (count + 1, earlier[-1]["absent"])
    assert after["model_hash"] == new["model_hash"] != before["model_hash"]
    checks.loaded(copy, folder / "model.safetensors", expected["runs"][name]["model"])
    if name in PRIVATE:
        old, grown = ((root / folder / "chain.jsonl").read_text() for root in (stored, copy))
        assert grown.splitlines()[1 : old.count("\n")] == old.splitlines()[1:]
        audit = report("audit", folder)
        assert (audit["passed"], audit["models"], audit["findings"]) == (True, count + 1, [])
    if name == "noised":
        assert new["leakage"] == earlier[-1]["leakage"] == before["settings"]["leakage.kappa"]
        for client in range(before["settings"]["clients"]):
            kept = folder / f"secrets/leakage-{client}"
            checks.assert_reports(checks.contents(kept), checks.contents(stored / kept))
    if name == "watermarked":
        assert new["trigger_accuracy"] > 0.9  # the same keys went on marking


def test_a_run_cannot_be_resumed_with_momentum(copy, monkeypatch):
    monkeypatch.chdir(copy)
    resume = ["simulate", "--resume", "--out", "runs/plaintext"]
    with pytest.raises(fl_chain.InputError, match=r"has server\.momentum=0\.0, not 0\.5"):
        command(*resume, "--set=server.momentum=0.5")


def test_the_marks_verify_and_the_claim_says_why_it_no_longer_does(expected, copy, monkeypatch):
    monkeypatch.chdir(copy)
    folder, marks = "runs/watermarked", expected["watermarks"]
    checks.assert_reports(report("watermark", "verify", folder), marks["verify"])
    status, text = command("watermark", "check", "claim.json", "--chain", folder, "--json")
    (found,), (before,) = json.loads(text)["claims"], marks["check"]["claims"]
    same = ("mark", "owner", "registered", "hits", "triggers")
    checks.assert_reports(found, {key: before[key] for key in same})
    # Its 15 hits, for the first mark and round, 11 nodes of the tree, and a shape of one axis.
    assert found["p_value"] == pytest.approx(1e-15 * 2 * 2 * 3**11 * 2)
    assert (status, "should make a new one" in found["verdict"]) == (1, True)


def test_a_stored_key_makes_a_new_claim(stored, expected, tmp_path):
    folder, claim = stored / "runs/watermarked", tmp_path / "claim.json"
    owner = expected["watermarks"]["verify"]["owners"][0]["client"]
    assert command("watermark", "claim", folder, "--owner", owner, "--out", claim)[0] == 0
    checked = report("watermark", "check", claim, "--chain", folder, "--trust-federation")
    assert checked["earliest"] == str(claim)
    # Edges that vote for a hash which is known beforehand let old salts be fitted one by one.
    status, text = command("watermark", "check", claim, "--chain", folder)
    assert (status, "give --trust-federation" in text, "no claim holds" in text) == (1, True, True)


def test_a_sweep_plays_nothing_again_and_gives_the_same_table(stored, expected, copy, monkeypatch):
    monkeypatch.chdir(copy)
    table, journal = Path("sweep/results.csv"), Path("sweep/runs.jsonl")
    table.unlink()
    assert command("sweep", *expected["sweep"], "--out", "sweep")[0] == 0
    assert journal.read_bytes() == (stored / journal).read_bytes()
    checks.assert_reports(rows(table), rows(stored / table))  # with each run's seconds
