"""The audit of a sealed run's folder, with its viewing keys and without."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from fl_chain import InputError
from fl_chain.node.viewing_keys import KeptKey
from fl_chain.protocol import codec
from fl_chain.protocol.memory import Memory
from tests.commands import command
from tests.explorer.chains import chain_report, change_digit, delete, editing, is_event


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_with_its_keys_every_verdict_is_checked_and_the_folder_is_only_read(sealed):
    (sealed / "secrets/viewing/.4-being-written.draft").touch()
    before = files_in(sealed)
    status, text = command("audit", sealed, "--json")
    report = json.loads(text)
    assert (status, report["passed"], report["result"]) == (0, True, "passed"), text
    assert (report["distances"], report["verdicts"], report["sealed_verdicts"]) == ("sealed", 3, 0)
    assert {finding["edge"] for finding in report["findings"]} == {3}
    assert "voted for another verdict" in {finding["deed"] for finding in report["findings"]}
    assert files_in(sealed) == before


def test_without_keys_it_does_not_say_passed(keyless):
    before = files_in(keyless)
    status, text = command("audit", keyless)
    last = "the public part holds; 3 verdicts are sealed, and were not checked"
    assert (status, text.splitlines()[-1], "passed" in text) == (0, last, False), text
    report = json.loads(command("audit", keyless, "--json")[1])
    assert (report["passed"], report["result"]) == (None, "public part holds")
    assert (report["verdicts"], report["sealed_verdicts"]) == (0, 3)
    assert files_in(keyless) == before
    with pytest.raises(InputError, match="--key goes with a federation's file"):
        command("audit", keyless, "--key", "edge.json")


def with_view(key, **changes):
    return replace(key, clients={**key.clients, 5: replace(key.clients[5], **changes)})


@pytest.mark.parametrize(
    "forge",
    [
        pytest.param(lambda key: with_view(key, seed=bytes(32)), id="a seed"),
        pytest.param(lambda key: with_view(key, norm=key.clients[5].norm + 1), id="a norm"),
        pytest.param(lambda key: replace(key, memory=Memory()), id="no memory"),
        pytest.param(lambda key: replace(key, seal=bytes(32)), id="the seal"),
        pytest.param(lambda key: replace(key, round=-1), id="the round"),
        pytest.param(lambda key: replace(key, clients={0: key.clients[0]}), id="one client"),
    ],
)
def test_a_forged_viewing_key_checks_nothing(sealed, forge):
    (path,) = (sealed / "secrets/viewing").glob("2-*")
    kept = codec.loads(KeptKey, path.read_bytes())
    path.write_bytes(codec.dumps(replace(kept, key=forge(kept.key))))
    status, text = command("audit", sealed)
    last = "audit INCOMPLETE: 1 verdicts were not checked"
    assert (status, text.splitlines()[-1]) == (1, last), text
    assert "the stored key of round 2 does not fit the chain" in text


def test_a_missing_or_damaged_key_leaves_the_audit_incomplete(sealed):
    first, second, _ = sorted((sealed / "secrets/viewing").iterdir())
    first.write_bytes(first.read_bytes()[:-9])
    second.unlink()
    status, text = command("audit", sealed)
    assert (status, text.splitlines()[-1]) == (1, "audit INCOMPLETE: 2 verdicts were not checked")


def test_changed_weights_in_the_summary_fail(sealed):
    summary = json.loads((sealed / "summary.json").read_text())
    summary["rounds"][1]["shares"].reverse()
    (sealed / "summary.json").write_text(json.dumps(summary))
    status, text = command("audit", sealed)
    assert (status, "round 2: summary.json has shares" in text) == (1, True)


@pytest.mark.parametrize(
    ("event", "change", "cause"),
    [
        ("ClientFlagged", None, "the ballot that won flags"),
        ("ClientFlagged", "topics", "the ballot that won flags"),
        ("VerdictVoted", None, "the fixed verdict has only 1 votes"),
        ("VerdictVoted", -1, "is not what its transaction said"),
        ("VerdictVoted", "topics", "was sent by another account"),
        ("VerdictFixed", None, "it has a verdict, but no vote fixed one"),
        ("VerdictFixed", 10, "no edge's transaction holds the ballot that was fixed"),
        ("VerdictFixed", 74, "commitments are not those of the ballot that won"),
        ("VerdictFixed", 138, "rests on another memory"),
        ("VerdictFixed", -1, "commitments are not those of the ballot that won"),
        ("EdgeNamed", None, "voted for another verdict, but was not named"),
        ("EdgeNamed", "topics", "was named, but did not vote for another verdict"),
        ("DistancesReconstructed", -100, "are not those that the edges' shares give"),
        ("RoundSealed", 10, "the seal is not the hash of the records"),
    ],
)
def test_a_changed_event_fails_without_any_key(keyless, event, change, cause):
    with editing(keyless) as entries:
        found = [(e, log) for e in entries for log in e["logs"] if is_event(log, event)]
        if event == "EdgeNamed":
            found = [(e, log) for e, log in found if b"verdict".hex() in log["data"]]
        entry, log = found[-1]
        if change is None:
            entry["logs"].remove(log)
        elif change == "topics":
            log["topics"][2] = change_digit(log["topics"][2], -1)
        else:
            log["data"] = change_digit(log["data"], change)
    mismatches = chain_report(keyless).mismatches
    assert any(cause in mismatch for mismatch in mismatches), mismatches


def test_a_changed_flag_fails_with_the_keys_too(sealed):
    with editing(sealed) as entries:
        delete(entries, 2, "ClientFlagged")
    status, text = command("audit", sealed)
    assert (status, "MISMATCH: round 2: the rule flags" in text) == (1, True)


def test_a_verdict_cannot_be_deleted_with_all_that_implies_it(keyless):
    implied = ("VerdictVoted", "VerdictFixed", "ClientFlagged", "FilteringWeakened", "EdgeNamed")
    with editing(keyless) as entries:
        delete(entries, 3, *implied, "ModelVoted", "ModelCommitted")
    mismatches = chain_report(keyless).mismatches
    assert mismatches
    assert all("called voteVerdict, but no event has its result" in m for m in mismatches)


def test_sources_has_the_sealed_contract_and_no_weigher(keyless, tmp_path):
    folders = command("sources", keyless, "--out", tmp_path / "out")[1].splitlines()
    metadata = (json.loads(Path(folder, "metadata.json").read_text()) for folder in folders)
    names = [name for m in metadata for name in m["settings"]["compilationTarget"].values()]
    assert names == ["SealedFederation", "Interpolator", "Roster", "Watermarks", "Spectral"]
