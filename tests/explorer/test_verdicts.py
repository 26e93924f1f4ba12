"""The audit runs the rule's deployed code: for rules of one's own, and against cheaters."""

import json
import shutil

import eth_abi
import numpy as np
import pytest
from torch import nn

from fl_chain import LocalFederation, Phase, RoundFailed
from fl_chain.chain import anvil, development
from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.archive import Archive
from fl_chain.chain.node import from_hex, to_hex
from fl_chain.chain.releases import claimed_release
from fl_chain.errors import SetupError
from fl_chain.explorer import ledger
from fl_chain.explorer.audit import audit
from fl_chain.explorer.history import History
from fl_chain.explorer.ledger import Ledger, artifact
from fl_chain.node.client import Client
from fl_chain.protocol.encoding import ONE
from tests.commands import command
from tests.explorer.chains import UPDATES, chain_report, delete, editing, history_of, is_event, live
from tests.learning.toys import train
from tests.promises.hostile import Cheat, turn
from tools.artifacts import ROOT

BUILD = ROOT / "build/contracts"
VERDICT = ("ClientFlagged", "FilteringWeakened", "WeightsFixed")
WRONG_WEIGHTS = "the weights or the step on the chain are not the rule's"
AT_THE_DEADLINE = "no weights were fixed before the deadline"


def change_a_weight(entry):
    for log in entry["logs"]:
        if is_event(log, "WeightsFixed"):
            types = ["bytes32", "uint256[]", "uint256", "bool"]
            hash_, weights, *rest = eth_abi.decode(types, from_hex(log["data"]))
            log["data"] = to_hex(
                eth_abi.encode(types, [hash_, [weights[0] + 1, *weights[1:]], *rest])
            )
    return entry


def reported(*target):
    status, text = command("audit", *target, "--json")
    report = json.loads(text)
    assert status == (0 if report["passed"] else 1)
    return report


def outcome(report):
    return report["passed"], report["verdicts"], report["mismatches"]


def script(federation, weights, flags=()):
    """Sets the verdict of a federation's ScriptedRule."""
    verdict = {"weights": weights, "step": ONE}
    verdict["flags"] = [{"position": position, "score": ONE} for position in flags]
    data = Artifact("ScriptedRule", BUILD).encode_call("script", verdict)
    rule = from_hex(history_of(federation).rule_address)
    assert federation.node.send(federation.owner, rule, data).succeeded


def posing_as_spectral(folder, code):
    """A copy of the shipped contracts, with this code in the spectral rule's place."""
    shutil.copytree(SHIPPED, folder)
    compiled = json.loads((folder / "Spectral.json").read_text()) | {"bytecode": to_hex(code)}
    (folder / "Spectral.json").write_text(json.dumps(compiled))
    return folder


def assert_incomplete(*target, verdicts):
    status, text = command("audit", *target)
    last = f"audit INCOMPLETE: {verdicts} verdicts were not checked"
    assert (status, text.splitlines()[-1]) == (1, last), text
    assert "not checked: verdicts, as the rule's code could not be run" in text
    report = reported(*target)
    assert (*outcome(report), report["unchecked_verdicts"]) == (False, 0, [], verdicts)


@pytest.mark.parametrize("rule", ["Nearest", "ScriptedRule"])
def test_a_rule_of_ones_own_is_checked_in_a_run_folder(tmp_path, rule):
    train(lambda: nn.Linear(6, 4), rounds=2, private=True, out=tmp_path, rule=rule, artifacts=BUILD)
    pauses = History(Ledger.of_folder(tmp_path)).rounds[1].find("FilterPaused")
    assert len(pauses) == (2 if rule == "ScriptedRule" else 0)
    assert outcome(reported(tmp_path)) == (True, 2, [])
    with editing(tmp_path) as entries:
        for entry in entries:
            change_a_weight(entry)
    assert chain_report(tmp_path).mismatches == [f"round {n}: {WRONG_WEIGHTS}" for n in (1, 2)]
    assert not reported(tmp_path)["passed"]


@pytest.mark.parametrize("rule", ["Nearest", "ScriptedRule"])
def test_a_rule_of_ones_own_is_checked_on_a_live_chain(monkeypatch, rule):
    with LocalFederation(clients=8, rule=rule, artifacts=BUILD) as federation:
        federation.aggregate(UPDATES)
        assert outcome(reported(*live(federation))) == (True, 1, [])
        entry_of = ledger.entry_of  # from here on, the RPC node lies about a weight
        monkeypatch.setattr(ledger, "entry_of", lambda *a: change_a_weight(entry_of(*a)))
        assert outcome(reported(*live(federation))) == (False, 1, [f"round 1: {WRONG_WEIGHTS}"])


def test_a_live_rule_with_storage_is_run_as_it_stood_at_each_verdict():
    with LocalFederation(clients=8, rule="ScriptedRule", artifacts=BUILD) as federation:
        federation.aggregate(UPDATES)
        script(federation, [0, 0, 1, 1, 1, 1, 1, 1], flags=[0, 1])
        assert federation.aggregate(UPDATES).flagged == [0, 1]
        script(federation, [1, 1, 1, 1, 1, 1, 0, 0])
        assert outcome(reported(*live(federation))) == (True, 2, [])
        federation.node.request("anvil_mine", hex(anvil.KEPT_STATES + 10))
        report = reported(*live(federation))
        assert (*outcome(report), report["result"]) == (False, 0, [], "incomplete")


def test_a_live_verdict_is_checked_after_the_node_has_dropped_its_state():
    with LocalFederation(clients=8, rule="Nearest", artifacts=BUILD) as federation:
        federation.aggregate(UPDATES)
        federation.node.request("anvil_mine", hex(anvil.KEPT_STATES + 10))
        assert outcome(reported(*live(federation))) == (True, 1, [])


def test_other_code_under_the_name_spectral_fails_by_its_verdicts(tmp_path):
    """It lets everyone in, and ends in the real rule's hash of its sources."""
    code = Artifact("ScriptedRule", BUILD).bytecode.replace(b"scripted", b"spectral")
    code = code[:-53] + Artifact("Spectral").bytecode[-53:]
    assert claimed_release("Spectral", code) == SHIPPED
    impostor = posing_as_spectral(tmp_path / "build", code)
    with LocalFederation(clients=8, artifacts=impostor) as federation:
        assert federation.aggregate(UPDATES).flagged == []
        Archive(tmp_path, federation.contract).update()
        reports = [audit(history_of(federation)), chain_report(tmp_path)]
    for report in reports:
        assert (report.rule, report.passed) == ("spectral", False)
        assert report.mismatches == [
            "round 1: the rule's twin flags [0, 1], but the chain []",
            f"round 1: {WRONG_WEIGHTS} twin's",
            "round 1: the notes on the chain are not the rule's twin's",
        ]


@pytest.mark.parametrize("rebuilt", [False, True])
def test_another_build_of_spectral_passes_but_is_not_taken_for_the_release(tmp_path, rebuilt):
    code = bytearray(Artifact("Spectral").bytecode)
    code[-20] ^= rebuilt  # in the hash of its sources
    with LocalFederation(clients=8, artifacts=posing_as_spectral(tmp_path / "b", code)) as fed:
        fed.aggregate(UPDATES)
        report = reported(*live(fed))
    assert outcome(report) == (True, 1, [])
    assert any("its code is no release's" in what for what in report["unchecked"]) == rebuilt


def test_without_anvil_the_audit_of_a_folder_is_incomplete(folder, monkeypatch):
    def missing():
        raise SetupError("npm has no Anvil for this platform")

    monkeypatch.setattr(anvil, "anvil_binary", missing)
    assert_incomplete(folder, verdicts=3)


def test_dropping_the_rules_deployment_does_not_get_a_changed_weight_past(folder):
    rule = History(Ledger.of_folder(folder)).rule_address
    with editing(folder) as entries:
        entries[:] = [entry for entry in entries if entry["created"] != rule]
    assert_incomplete(folder, verdicts=3)
    with editing(folder) as entries:
        for entry in entries:
            change_a_weight(entry)
    assert not chain_report(folder).passed


@pytest.mark.parametrize(
    "code",
    [
        pytest.param("0x", id="none"),
        pytest.param("0x5f5ffd", id="reverts"),
        pytest.param("0x60015ff3", id="answers one byte"),
    ],
)
def test_where_the_live_rule_does_not_run_the_audit_is_incomplete(code):
    with LocalFederation(clients=3) as federation:
        federation.aggregate(np.eye(3))
        federation.node.request("anvil_setCode", history_of(federation).rule_address, code)
        federation.node.request("anvil_mine", hex(anvil.KEPT_STATES + 10))
        assert_incomplete(*live(federation), verdicts=1)


@pytest.mark.parametrize("number", [2, 3])
@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (["WeightsFixed"], WRONG_WEIGHTS),
        (VERDICT, WRONG_WEIGHTS),
        ([*VERDICT, "ModelVoted"], "the rule flags"),
        (["DistancesReconstructed"], "there is a verdict, but no distances"),
        ([*VERDICT, "DistancesReconstructed"], "there is a verdict, but no distances"),
    ],
)
def test_deleting_a_committed_rounds_verdict_fails(folder, number, events, cause):
    with editing(folder) as entries:
        delete(entries, number, *events)
    mismatches = chain_report(folder).mismatches
    assert any(m.startswith(f"round {number}: {cause}") for m in mismatches), mismatches


@pytest.fixture(scope="module")
def aborts(tmp_path_factory):
    """The chain of a federation whose rounds end in each way: 1 and 5 commit, 2 is aborted by the
    filter, 3 at its deadline once it is measured, and 4 with too few clients."""
    folder = tmp_path_factory.mktemp("aborts")
    with LocalFederation(clients=8, rule="mean", hostile_clients=2) as federation:
        federation.aggregate(UPDATES)
        archive = Archive(folder, federation.contract)
        cheating = [turn(c, Cheat, direction=[2**31] * 50) for c in federation.clients[:4]]
        with pytest.raises(RoundFailed, match="too few clients passed their proofs"):
            federation.aggregate(UPDATES)
        for client in cheating:
            turn(client, Client)
        federation.begin(UPDATES)
        while federation.step() != Phase.FILTERING:
            pass
        miss_the_deadline(federation)
        with pytest.raises(RoundFailed, match="too few clients took part"):
            federation.aggregate([*UPDATES[:3], *[None] * 5])
        federation.aggregate(UPDATES)
        archive.update()
    return folder


def miss_the_deadline(federation):
    status = federation.contract.status()
    development.skip_time(federation.node, status.seating.deadlines.resolve + 1)
    federation.contract.advance(federation.owner, status.round)


@pytest.fixture
def aborted(aborts, tmp_path):
    return shutil.copytree(aborts, tmp_path / "aborts")


def test_aborted_rounds_pass_and_only_the_filters_abort_is_a_verdict(aborted):
    history = History(Ledger.of_folder(aborted))
    assert history.rounds[3].is_measured
    assert history.rounds[3].log.abort_reason == AT_THE_DEADLINE
    report = audit(history)
    assert (report.passed, report.rounds, report.models, report.verdicts) == (True, 5, 2, 3)


def test_a_round_whose_rule_has_paused_passes_before_and_after_its_deadline():
    with LocalFederation(clients=8, rule="ScriptedRule", artifacts=BUILD) as federation:
        turn(federation.clients[0], Cheat, direction=[2**31] * 50)
        federation.begin(UPDATES)
        while federation.step() != Phase.FILTERING:
            pass
        contract = federation.contract
        contract.filter(federation.owner, 1, contract.round_log(1))
        assert contract.round_log(1).rejected.keys() == {0}
        assert outcome(reported(*live(federation))) == (True, 0, [])
        miss_the_deadline(federation)
        assert outcome(reported(*live(federation))) == (True, 0, [])


def abort_instead(entries, number, reason):
    """Rewrites the chain's last round as one that was aborted where its weights were fixed."""
    entry, log = [(e, g) for e in entries for g in e["logs"] if is_event(g, "WeightsFixed")][-1]
    del entries[entries.index(entry) + 1 :]
    delete(entries, number, *VERDICT)
    topics = [to_hex(artifact("Federation").topic("RoundAborted")), log["topics"][1]]
    entry["logs"].append(log | {"topics": topics, "data": encoded(reason)})
    return entry


def encoded(reason):
    return to_hex(eth_abi.encode(["string"], [reason]))


@pytest.mark.parametrize("reason", [AT_THE_DEADLINE, "too few clients took part", ""])
def test_a_verdict_that_is_passed_off_as_an_abort_fails(aborted, reason):
    with editing(aborted) as entries:
        abort_instead(entries, 5, reason)
    assert chain_report(aborted).mismatches == [f"round 5: {WRONG_WEIGHTS}"]


@pytest.mark.parametrize("reason", [AT_THE_DEADLINE, "too few clients took part"])
def test_rewording_the_filters_abort_does_not_hide_its_rejections(aborted, reason):
    with editing(aborted) as entries:
        delete(entries, 2, "ClientRejected")
        logs = (log for entry in entries for log in entry["logs"])
        next(log for log in logs if is_event(log, "RoundAborted"))["data"] = encoded(reason)
    cause = "round 2: the proofs of [0, 1, 2, 3] fail, but [] were rejected"
    assert chain_report(aborted).mismatches == [cause]


@pytest.mark.parametrize(
    ("number", "events"),
    [
        (2, ["ClientRejected", "RoundAborted"]),
        (2, ["ClientRejected", "DistancesReconstructed"]),
        (5, [*VERDICT, "ModelVoted", "ModelCommitted"]),
    ],
)
def test_deleting_a_verdict_and_every_event_that_implies_it_fails(aborted, number, events):
    with editing(aborted) as entries:
        delete(entries, number, *events)
    assert not chain_report(aborted).passed


def test_a_verdict_that_is_passed_off_as_an_abort_after_the_deadline_fails(aborted):
    """No signature covers a run folder's time stamps."""
    with editing(aborted) as entries:
        abort_instead(entries, 5, AT_THE_DEADLINE)["timestamp"] += 10**6
    assert not chain_report(aborted).passed
