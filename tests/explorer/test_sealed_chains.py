"""The audit of a sealed federation on a live chain, whose edges may lie or lose what they hold."""

import json
import os
import re
import signal
from dataclasses import replace

import numpy as np
import pytest
import tomlkit

from fl_chain import LocalFederation, Phase, RoundFailed
from fl_chain.chain import development
from fl_chain.chain.archive import Archive
from fl_chain.chain.node import Node, to_hex
from fl_chain.deployment import viewing
from fl_chain.deployment.keys import PASSPHRASE_VARIABLE
from fl_chain.explorer import unsealing
from fl_chain.explorer.audit import audit
from fl_chain.explorer.audit_report import Result
from fl_chain.explorer.pages import Pages
from fl_chain.explorer.unsealing import Unsealer
from fl_chain.node.client import Client
from fl_chain.node.edge import Edge
from fl_chain.simulation import federation as simulated
from tests.commands import command
from tests.deployment.cluster import Cluster
from tests.explorer.chains import (
    UPDATES,
    chain_report,
    delete,
    editing,
    history_of,
    keys_of,
    unsealed,
)
from tests.promises.hostile import Cheat, DeadEdge, LyingEdge, turn
from tests.released.pages import Explorer
from tools.artifacts import ROOT


@pytest.fixture
def federation():
    with LocalFederation(clients=8, distances="sealed") as federation:
        yield federation


def play_until(federation, phase):
    federation.begin(UPDATES)
    while federation.step() != phase:
        pass
    return federation.contract.status()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"flagged": [6, 7]}, "the rule flags [0, 1], but the chain [6, 7]"),
        ({"too_long": [7]}, "the viewing key rejects [], but the chain [7]"),
        ({"weights_hash": b"\x66" * 32}, "the weights, the step or the scores that the chain"),
        ({"weights_hash": bytes(32)}, "the weights, the step or the scores that the chain"),
        ({"next_memory": b"\x66" * 32}, "the memory that the chain commits to is not the rule's"),
    ],
)
def test_only_a_key_catches_two_edges_that_fix_a_wrong_verdict(federation, change, cause):
    status = play_until(federation, Phase.FILTERING)
    for number, edge in enumerate(federation.edges[:3]):
        edge.state.refresh()
        judged = edge.sealed_judge.judge(status)
        ballot = replace(judged.verdict.ballot, **change if number else {})
        basis = (judged.memory_hash, judged.inputs)
        federation.contract.vote_verdict(edge.identity, status, *basis, ballot)
    assert audit(history_of(federation)).result == Result.PUBLIC_PART_HOLDS

    history = unsealed(federation)
    first, second, *_ = audit(history).mismatches
    assert first == "round 1: edges [1, 2] fixed a verdict that is not the rule's"
    assert second.startswith(f"round 1: {cause}")
    pages = Pages(history, "a title", str)
    assert "is not the rule's" in pages.overview(1)
    assert ('id="disputed"' in (page := pages.round("1")), "%" in page) == (True, False)


def test_rejections_aborts_and_a_reset_are_followed(federation, tmp_path):
    contract = federation.contract
    turn(federation.clients[6], Cheat, direction=[2**31] * 50)
    turn(federation.clients[7], Cheat, direction=[1] * 50)
    assert federation.aggregate(np.abs(UPDATES)).rejected == [6, 7]
    archive = Archive(tmp_path, contract)
    for client in federation.clients[4:6]:
        turn(client, Cheat, direction=[2**22] * 50)
    with pytest.raises(RoundFailed, match="too few clients passed their proofs"):
        federation.aggregate(UPDATES)
    for client in federation.clients:
        turn(client, Client)
    federation.aggregate(UPDATES)
    memory = contract.sealed_status(contract.status()).memory_hash
    for edge in federation.edges[:3]:
        contract.vote_reset(edge.identity, 3, memory if edge.state.index < 2 else bytes(32))
    federation.aggregate(UPDATES)
    status = play_until(federation, Phase.FILTERING)
    development.skip_time(federation.node, status.seating.deadlines.resolve + 1)
    contract.advance(federation.owner, status.round)
    archive.update()

    report = audit(unsealed(federation))
    assert (report.mismatches, report.passed, report.rounds, report.verdicts) == ([], True, 5, 4)
    assert chain_report(tmp_path).result == Result.PUBLIC_PART_HOLDS
    recorded = (tmp_path / "chain.jsonl").read_text()
    for number, events, cause in [
        (
            1,
            ["ClientRejected"],
            "round 1: the proofs and the ballot reject [6, 7], but the chain []",
        ),
        (2, ["RoundAborted"], "round 2: the round was not aborted, against the ballot"),
        (3, ["MemoryResetVoted"], "round 3: the memory was reset, on 0 votes"),
        (3, ["MemoryResetVoted", "MemoryReset"], "round 4: the verdict rests on another memory"),
    ]:
        (tmp_path / "chain.jsonl").write_text(recorded)
        with editing(tmp_path) as entries:
            delete(entries, number, *events)
        mismatches = chain_report(tmp_path).mismatches
        assert any(mismatch.startswith(cause) for mismatch in mismatches), mismatches


def test_a_key_comes_from_any_honest_edge_until_its_time_is_over(monkeypatch):
    monkeypatch.setattr(simulated, "_FOR_GOOD", 10**6)
    with LocalFederation(clients=8, distances="sealed") as federation:
        edges = federation.edges
        federation.aggregate(UPDATES)
        development.skip_time(federation.node, 10**6)
        federation.aggregate(UPDATES)  # before which the edges erase the first round's key
        for edge in edges:
            edge.prune()
        holders = [e for e in edges if e.state.storage.viewing_keys.list_keys()]
        turn(holders[0], LyingEdge)
        report = audit(unsealed(federation))
        assert (report.result, report.verdicts) == (Result.PUBLIC_PART_HOLDS, 1)
        assert "the chartered time to view them is over" in "\n".join(report.lines())

        for edge in holders[1:]:
            turn(edge, DeadEdge)
        report = audit(unsealed(federation))
        assert (report.result, report.unchecked_verdicts) == (Result.INCOMPLETE, 1)
        assert "it sent a key that does not fit the chain" in "\n".join(report.lines())

        # A live explorer asks again, but not at every new block.
        unsealer = Unsealer(keys_of(federation))
        assert unsealer.unseal(history_of(federation)).rounds[2].withheld
        turn(holders[1], Edge)
        assert unsealer.unseal(history_of(federation)).rounds[2].withheld
        monkeypatch.setattr(unsealing, "_RETRY_SECONDS", 0)
        assert unsealer.wants_to_retry
        assert unsealer.unseal(history_of(federation)).rounds[2].unsealed
        assert not unsealer.wants_to_retry


def test_a_rule_of_ones_own_never_runs_at_the_rpc_node(monkeypatch):
    build = ROOT / "build/contracts"
    with LocalFederation(8, rule="Nearest", artifacts=build, distances="sealed") as federation:
        distances = to_hex(federation.aggregate(UPDATES).log.measurements.pack_rows())[2:]
        request, told = Node.request, set()

        def overheard(node, method, *arguments):
            if distances in json.dumps(arguments):
                told.add(node.url)
            return request(node, method, *arguments)

        monkeypatch.setattr(Node, "request", overheard)
        report = audit(unsealed(federation))
        assert (report.passed, report.verdicts) == (True, 1)
        assert told
        assert federation.node.url not in told


@pytest.mark.slow
def test_deployed_edges_unseal_for_an_edge_and_an_auditor_but_not_a_client(tmp_path, monkeypatch):
    monkeypatch.setenv(PASSPHRASE_VARIABLE, "test")
    with Cluster(tmp_path, rounds=2) as cluster:
        cluster.add_party("auditor0")
        cluster.deploy().owner("enrol", "auditor0.card.toml")
        cluster.start_all().wait(lambda status: status.finished)

        def run(name, viewer=None, *options):
            key = ["--key", tmp_path / f"{viewer}.json"] if viewer else []
            return command(name, cluster.path, *key, *options)

        assert run("audit")[1].endswith("2 verdicts are sealed, and were not checked\n")
        assert "distances are sealed" in (text := run("status")[1])
        assert "auditor auditor0" in text
        assert "weight" not in text
        for viewer in ("edge4", "auditor0"):
            status, text = run("audit", viewer)
            assert (status, text.splitlines()[-1]) == (0, "audit passed"), text
            assert (
                f"2 verdicts by the rule's deployed code, unsealed with the key of {viewer}" in text
            )
        verdict = json.loads(run("status", "auditor0", "--json")[1])["verdict"]
        weights = [client["weight"] for client in verdict["clients"]]
        assert (verdict["round"], len(weights), sum(weights)) == (2, 6, pytest.approx(1))
        assert f"weight {weights[0]:.2%}" in run("status", "edge1")[1]
        cluster.spawn("explore", ["explore", cluster.path, "--port", 0, "--key", "auditor0.json"])
        page = Explorer(cluster).page("/round/2")
        assert "with the key of auditor0" in page
        validation, _, clients = page.partition("Phases")
        assert "Validation of its model" in validation
        assert re.findall(r"[\d.]+%", clients) == [f"{weight:.2%}" for weight in weights]
        cluster.kill("explore")

        assert "stay sealed: no edge gave the viewing key" in run("status", "client0")[1]
        # An edge that takes connections and never answers is waited for once, not once a round.
        os.kill(cluster.pid("edge0"), signal.SIGSTOP)
        monkeypatch.setattr(viewing, "_REQUEST_SECONDS", 3)
        status, text = run("audit", "client0")
        assert (status, text.splitlines()[-1]) == (
            1,
            "audit INCOMPLETE: 2 verdicts were not checked",
        )
        assert "the caller was no edge or auditor in round 2" in text
        assert "edge 0: it did not answer an earlier request in time" in text

        table = tomlkit.parse(cluster.path.read_text())
        table["chain"]["code"]["roster"] = "66" * 32
        cluster.path.write_text(tomlkit.dumps(table))
        status, text = run("audit")
        assert (status, "MISMATCH: chain.code.roster is" in text) == (1, True)
