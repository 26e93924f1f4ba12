import json
from dataclasses import replace

import pytest
import solcx
from torch import nn

from fl_chain import InputError, LocalFederation, RoundFailed
from fl_chain.explorer.audit import audit
from fl_chain.explorer.history import History
from fl_chain.explorer.ledger import ChainReader, Ledger, artifact
from tests.commands import command
from tests.explorer.chains import change_digit
from tests.learning.toys import train
from tests.promises.hostile import Cheat, turn
from tools.artifacts import ROOT


@pytest.mark.parametrize("rule", ["spectral", "multi-krum", "mean"])
def test_an_honest_run_passes(tmp_path, rule):
    train(lambda: nn.Linear(6, 4), rounds=2, private=True, out=tmp_path, rule=rule)
    status, text = command("audit", tmp_path)
    assert (status, text.splitlines()[-1]) == (0, "audit passed")
    assert ("committed in round 2" in text, "edges' votes" in text, "found:" in text) == (
        True,
        True,
        False,
    )


def test_a_run_with_a_lying_edge_passes_and_names_it(folder):
    status, text = command("audit", folder, "--json")
    report = json.loads(text)
    assert (status, report["passed"], {found["edge"] for found in report["findings"]}) == (
        0,
        True,
        {3},
    )
    lies = [f for f in report["findings"] if f["deed"] == "posted wrong distance shares"]
    assert [(lie["round"], lie["named"]) for lie in lies] == [(1, True), (2, True), (3, True)]
    assert "found: edge 3 (0x" in command("audit", folder)[1]


def test_one_changed_byte_of_the_model_fails(folder):
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "model.safetensors").write_bytes(data)
    status, text = command("audit", folder)
    assert (status, "MISMATCH: no round committed the model" in text) == (1, True)


@pytest.mark.parametrize(
    ("key", "value"),
    [("flagged", []), ("named", []), ("rejected", [1]), ("shares", [1]), ("capped", [1])],
)
def test_a_changed_verdict_in_the_summary_fails(folder, key, value):
    summary = json.loads((folder / "summary.json").read_text())
    summary["rounds"][1][key] = value
    (folder / "summary.json").write_text(json.dumps(summary))
    status, text = command("audit", folder)
    assert (status, f"round 2: summary.json has {key} {value}, but the chain" in text) == (1, True)


@pytest.mark.parametrize("distances", ["public", "sealed"])
def test_a_summary_cannot_hide_whom_the_floor_capped(tmp_path, distances):
    settings = {"sizes": [1] * 7 + [1000], "rule": "mean", "distances": distances}
    train(lambda: nn.Linear(6, 4), rounds=1, private=True, out=tmp_path, **settings)
    assert command("audit", tmp_path)[0] == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    summary["rounds"][0]["capped"] = []
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert "summary.json has capped [], but the chain [7]" in command("audit", tmp_path)[1]


@pytest.mark.parametrize(
    ("event", "change", "cause"),
    [
        ("ClientFlagged", None, "the rule flags"),
        ("ClientFlagged", -1, "with other scores"),
        ("NotesWritten", -1, "the notes on the chain are not the rule's"),
        ("NotesWritten", None, "the notes on the chain are not the rule's"),
        ("WeightsFixed", -1, "are not the rule's"),
        ("ManifestRecorded", 65, "did not sign the manifest"),
        ("SharesPosted", 140, "is not what its transaction said"),
        ("DistancesReconstructed", -100, "are not those that the edges' shares give"),
        ("UploadsAttested", None, "the attestations give the cohort"),
        ("ModelVoted", -1, "is not what its transaction said"),
        ("RoundOpened", 10, "did not start from the model before it"),
        ("RoundOpened", "raw", "is not the one that its sender signed"),
        ("EdgeNamed", "topics", "was named, but its shares are right"),
    ],
)
def test_a_changed_event_on_the_recorded_chain_fails(folder, event, change, cause):
    header, *entries = map(json.loads, (folder / "chain.jsonl").read_text().splitlines())
    topic = "0x" + artifact("Federation").topic(event).hex()
    entry, log = [(e, log) for e in entries for log in e["logs"] if log["topics"][0] == topic][-1]
    if change is None:
        entry["logs"].remove(log)
    elif change == "raw":
        entry["raw"] = change_digit(entry["raw"], -142)  # in the selector
    elif change == "topics":
        log["topics"][2] = change_digit(log["topics"][2], -1)
    else:
        log["data"] = change_digit(log["data"], change)
    (folder / "chain.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in (header, *entries))
    )
    status, text = command("audit", folder)
    assert (status, cause in text) == (1, True), text


def test_a_live_chain_with_rejections_aborts_amendments_and_a_reorganisation(rng, tmp_path):
    updates = list(rng.normal(1, 1, (8, 50)))
    with LocalFederation(clients=8, rule="mean", sizes=range(1, 9)) as federation:
        reader, registry = ChainReader(federation.contract), federation.contract.registry
        turn(federation.clients[0], Cheat, direction=[2**31] * 50)
        first = federation.aggregate(updates)
        (tmp_path / "model").write_bytes(
            federation.edges[0].state.stored_model(bytes.fromhex(first.model_hash))
        )
        with pytest.raises(RoundFailed):
            federation.aggregate(updates[:3] + [None] * 5)
        fork = federation.node.request("evm_snapshot")
        federation.contract.open_round(federation.owner)
        assert len(History(reader.read()).rounds) == 3
        federation.node.request("evm_revert", fork)
        assert len(History(reader.read()).rounds) == 2

        membership = registry.membership()
        fewer = replace(membership.thresholds, clients=6, hostile=1)
        clients = {id_: client for id_, client in membership.clients.items() if id_ != 2}
        registry.amend(federation.owner, replace(membership, thresholds=fewer, clients=clients))
        federation.contract.open_round(federation.owner)
        history = History(reader.read())
        assert history.rounds[3].seating == federation.contract.status().seating
        assert audit(history).mismatches == []
        where = ["--rpc", federation.node.url, "--contract", federation.address]
        assert "committed in round 1" in command("audit", *where, "--model", tmp_path / "model")[1]


def test_the_exported_input_compiles_to_the_deployed_code(folder, tmp_path):
    folders = command("sources", folder, "--out", tmp_path / "out")[1].splitlines()
    ledger = Ledger.of_folder(folder)
    assert len(folders) == 6
    assert folders[0].lower().endswith(f"contracts/full_match/31337/{ledger.federation}")
    request = json.loads((ROOT / folders[0] / "input.json").read_text())
    output = solcx.compile_standard(request, solc_binary=ROOT / "tools/solc-v0.8.39")
    code = output["contracts"]["contracts/Federation.sol"]["Federation"]["evm"]["bytecode"][
        "object"
    ]
    deployment = next(r for r in ledger.transactions if r.creates and r.target == ledger.federation)
    assert deployment.calldata.hex().startswith(code)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a run folder"),
        (["tests"], "has no chain.jsonl"),
        (["--rpc", "http://127.0.0.1:1", "--contract", "0x1"], "should be an address"),
    ],
)
def test_a_wrong_target_names_the_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        command("audit", *arguments)
