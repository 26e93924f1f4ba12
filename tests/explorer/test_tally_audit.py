"""The audit of tallies, against altered records and edges that lie together."""

import json
import shutil
from dataclasses import replace

import eth_abi
import pytest
from eth_utils.abi import collapse_if_tuple
from torch import nn

from fl_chain import LocalFederation
from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.archive import Archive
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.development import fund
from fl_chain.chain.node import from_hex, to_hex
from fl_chain.chain.tallies import TalliesContract
from fl_chain.explorer.audit import audit
from fl_chain.explorer.history import History
from fl_chain.explorer.ledger import ChainReader, Ledger, artifact
from fl_chain.explorer.pages import Pages
from fl_chain.node import tally_edge
from fl_chain.node.edge import Edge
from fl_chain.node.storage import MemoryStore
from fl_chain.node.transport import MemoryTransport
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import BEFORE_TALLIES
from fl_chain.simulation.federation import Restored
from tests.commands import command
from tests.explorer.chains import chain_report, change_digit, editing, history_of
from tests.explorer.tallied import answers, consortium, train
from tests.explorer.test_contracts import roster_after
from tests.learning import toys
from tests.promises.test_tallies import SURVEY


def events(entries, name, tally):
    """Each such event of this tally, with its transaction."""
    topics = [to_hex(artifact("Tallies").topic(name)), f"0x{BEFORE_TALLIES + tally:064x}"]
    found = [(e, log) for e in entries for log in e["logs"] if log["topics"][:2] == topics]
    assert found
    return found


def without(*names, keep=0):
    def tamper(entries):
        for name in names:
            for entry, log in events(entries, name, 1)[keep:]:
                entry["logs"].remove(log)

    return tamper


def changed(name, argument, change, tally=1):
    """Changes one argument of the tally's last such event."""
    inputs = next(e["inputs"] for e in artifact("Tallies").abi if e.get("name") == name)
    types = {p["name"]: collapse_if_tuple(p) for p in inputs if not p["indexed"]}

    def tamper(entries):
        _, log = events(entries, name, tally)[-1]
        values = eth_abi.decode(list(types.values()), from_hex(log["data"]))
        new = [change(v) if key == argument else v for key, v in zip(types, values, strict=True)]
        log["data"] = to_hex(eth_abi.encode(list(types.values()), new))

    return tamper


def flip(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def a_better_auc(result):
    return *result[:2], result[2].replace(b'"auc":0.', b'"auc":0.9')


def an_honest_edge_named(entries):
    _, log = events(entries, "EdgeNamed", 1)[0]
    log["topics"][2] = change_digit(log["topics"][2], -1)


def a_second_panel(entries):
    (_, log), (entry, accepted) = (
        events(entries, *which)[0] for which in (("PanelFixed", 1), ("AnswersAccepted", 2))
    )
    entry["logs"].append(log | {"topics": [log["topics"][0], accepted["topics"][1]]})


def a_tally_left_out(entries):
    number = f"0x{BEFORE_TALLIES + 1:064x}"
    entries[:] = [e for e in entries if all(number not in log["topics"] for log in e["logs"])]


def a_model_scored_twice(entries):
    first, second = (entries.index(events(entries, "RoundOpened", n)[0][0]) for n in (1, 2))
    entries.insert(first + 1, entries.pop(second))


def no_tallies_at_all(entries):
    topic = to_hex(artifact("Roster").topic("ServingTallies"))
    for entry in entries:
        entry["logs"] = [log for log in entry["logs"] if log["topics"][0] != topic]


TAMPERINGS = {
    "tally 1: its subject is not model 1": changed("RoundOpened", "modelHash", flip),
    "tally 2: model 1 had been put to the sites already": a_model_scored_twice,
    "tally 2 does not follow the tally before it": a_tally_left_out,
    "did not sign the manifest": changed("ManifestRecorded", "manifestHash", flip),
    "tally 1: the attestations give the cohort": without("UploadsAttested", keep=1),
    "tally 1: the seal is not the hash": changed("RoundSealed", "seal", flip),
    "tally 1: SharesPosted of edge": changed("SharesPosted", "shares", flip),
    "validity values were reconstructed, though too few": without("SharesPosted", keep=2),
    "the validity values on the chain are not": changed(
        "DistancesReconstructed", "measurements", flip
    ),
    "tally 1: edge 1 was named, but its shares are right": an_honest_edge_named,
    "but there are no validity values": without("DistancesReconstructed"),
    "are valid, but [1, 2, 3, 4, 5] were": changed("AnswersAccepted", "clients", lambda s: s[1:]),
    "are valid, but [] were accepted": without("AnswersAccepted"),
    "only 3 answers were accepted, where a sum needs 4": changed(
        "AnswersAccepted", "clients", lambda seats: seats[:3]
    ),
    "voted on other answers": changed("AnswersAccepted", "clients", lambda seats: seats[:5]),
    "the panel that it fixed is not": changed("PanelFixed", "accounts", lambda sites: sites[1:]),
    "tally 2: it fixed a second panel": a_second_panel,
    "but the answers give the middle of 6 sites": without("PanelFixed"),
    "tally 1: ResultVoted of edge": changed("ResultVoted", "resultHash", flip),
    "the committed result has only 1 votes": without("ResultVoted", keep=2),
    "the committed result has only 0 votes": changed("TallyCommitted", "result", a_better_auc),
    "2 edges voted alike, but no result was committed": without("TallyCommitted"),
    "called voteResult, but no event": without("ResultVoted", "TallyCommitted"),
    "its result is for model 2, not 1": changed("TallyCommitted", "commits", lambda n: n + 1),
    "called serveTallies, but no event": no_tallies_at_all,
}


def test_a_validated_run_holds_and_its_lying_edge_is_found(hospitals, validated, tmp_path):
    report = json.loads(command("audit", hospitals.folder, "--json")[1])
    assert (report["passed"], report["tallies"]) == (True, len(hospitals.rounds))
    assert {(found["round"], found["edge"]) for found in report["findings"]} == {(None, 0)}
    status, text = command("audit", validated)
    assert (status, "sealed distances" in text) == (0, True)
    assert "posted wrong validity shares in tally 1" in text
    assert "voted for another result in tally 1, 2" in text

    address = Ledger.of_folder(validated).address_of("Tallies")
    folders = command("sources", validated, "--out", tmp_path / "out")[1].splitlines()
    (own,) = (folder for folder in folders if folder.lower().endswith(address))
    assert (tmp_path / own / "sources/contracts/Tallies.sol").is_file()


@pytest.mark.parametrize("cause", TAMPERINGS)
def test_a_changed_tally_on_the_recorded_chain_fails(validated, cause):
    with editing(validated) as entries:
        TAMPERINGS[cause](entries)
    mismatches = chain_report(validated).mismatches
    assert any(cause in mismatch for mismatch in mismatches), mismatches
    assert not any(mismatch.startswith("round") for mismatch in mismatches)


def the_last_as_the_best(summary):
    last = summary["rounds"][-1]
    summary["best"] |= {"round": last["round"], "model_hash": last["model_hash"]}


SUMMARIES = {
    "round 1: summary.json has another validation": lambda s: s["rounds"][0]["validation"][
        "scores"
    ].update(auc=0.99),
    "round 2: summary.json has another validation": lambda s: s["rounds"][1].pop("validation"),
    "summary.json has best {": the_last_as_the_best,
    "'threshold': 0.5}, but the chain": lambda s: s["best"].update(threshold=0.5),
    "summary.json has best None": lambda s: s.pop("best"),
    "summary.json has threshold 0.5": lambda s: s.update(threshold=0.5),
    "summary.json has other rounds": lambda s: s["rounds"].append(s["rounds"][0]),
}


@pytest.mark.parametrize("cause", SUMMARIES)
def test_a_changed_validation_in_the_summary_fails(validated, cause):
    summary = json.loads((validated / "summary.json").read_text())
    SUMMARIES[cause](summary)
    (validated / "summary.json").write_text(json.dumps(summary))
    status, text = command("audit", validated)
    assert (status, cause in text) == (1, True), text


def test_the_best_models_file_must_be_the_one_that_was_chosen(validated, folder):
    for run in (validated, folder):  # the second did not validate
        shutil.copy(run / "model.safetensors", run / "best.safetensors")
        assert "MISMATCH: best.safetensors is not the model" in command("audit", run)[1]
    (validated / "best.safetensors").unlink()
    assert "has no best.safetensors" in command("audit", validated)[1]


def test_a_best_model_with_a_frozen_base_is_known_by_both_its_files(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 4))

    toys.train(make, rounds=2, private=True, validation=0.2, out=tmp_path)
    assert command("audit", tmp_path)[0] == 0
    for name in ("best.safetensors", "best.trained.safetensors"):
        (tmp_path / name).write_bytes(flip((tmp_path / name).read_bytes()))
        assert f"MISMATCH: {name} is not the model" in command("audit", tmp_path)[1]


def test_edges_that_agree_on_a_report_that_belies_the_chain_fail(monkeypatch):
    conclude, transact = tally_edge.conclude, TalliesContract._transact

    def reporting(**lie):
        return tally_edge, "conclude", lambda *given: replace(conclude(*given), **lie)

    def voting(**lie):
        def send(contract, sender, function, *args):
            args = (*args[:-1], args[-1] | lie) if function == "voteResult" else args
            return transact(contract, sender, function, *args)

        return TalliesContract, "_transact", send

    lies = {
        "the first model to be scored is not counted as the best": reporting(is_best=False),
        "the report has the pooled scores of 9 sites, but": reporting(sites=9),
        "the report has the middle of 7 sites, but": reporting(pooled=False),
        "the report and the contract differ": voting(isBest=False),
        "the edges committed a report that cannot be read": voting(report=b"\xff<"),
    }
    with consortium() as (federation, tallies):
        for lie in lies.values():
            train(federation)
            with monkeypatch.context() as patch:
                patch.setattr(*lie)
                tallies.scores(answers(range(7)))
        pairs = zip(lies, audit(history_of(federation)).mismatches, strict=True)
    for number, (cause, mismatch) in enumerate(pairs, 1):
        assert mismatch.startswith(f"tally {number}: {cause}")


def test_a_questions_subject_is_that_of_the_owners_call(tmp_path):
    with consortium() as (federation, tallies):
        tallies.contract.ask(federation.owner, SURVEY.subject, False)
        Archive(tmp_path, federation.contract).update()
    assert chain_report(tmp_path).passed
    with editing(tmp_path) as entries:
        changed("RoundOpened", "modelHash", flip)(entries)
    cause = "tally 1: it is not the tally that its transaction asked for"
    assert chain_report(tmp_path).mismatches == [cause]


def test_a_tally_has_its_models_seats_through_draws_and_amendments():
    with consortium(10, invited=7) as (federation, tallies):
        seatings, registry = [], federation.contract.registry
        for removed in ((), (0,), (1, 2)):
            train(federation)
            now = registry.membership()
            clients = {id_: own for id_, own in now.clients.items() if id_ not in removed}
            registry.amend(federation.owner, replace(now, clients=clients))
            if len(removed) == 2:
                federation.contract.open_round(federation.owner)
            assert tallies.scores(answers(range(10)))
            seatings.append(tallies.contract.status().seating)
        history = history_of(federation)
        assert [tally.seating for tally in history.tallies.values()] == seatings
        assert seatings[0].ids != seatings[1].ids
        assert seatings[2].ids != history.latest.seating.ids
        assert history.standing == tallies.contract.standing(tallies.contract.status())
        assert audit(history).passed


def test_a_batch_sent_to_the_wrong_contract_belongs_to_nothing():
    with consortium() as (federation, tallies):
        gas = train(federation).gas
        tallies.scores(answers(range(7)))
        (before,) = history_of(federation).tallies.values()
        batch = [{"client": 99, "norm": 1} | dict.fromkeys(("manifestHash", "r", "vs"), bytes(32))]
        tallies.contract._transact(federation.owner, "record", 1, batch)
        federation.contract._transact(federation.owner, "record", before.number, batch)
        history = history_of(federation)
        assert (history.latest.gas, history.tallies[before.number].gas) == (gas, before.gas)

        tallies.contract._transact(federation.owner, "record", before.number, batch)
        history = history_of(federation)
        assert audit(history).passed
        page = Pages(history, "", str).transaction(history.ledger.transactions[-1].hash)
        assert "= nobody" in page


def test_look_alike_tallies_fail_though_they_are_named_after_the_reading_began(tmp_path):
    build = shutil.copytree(SHIPPED, tmp_path / "build")
    code = bytearray(Artifact("Tallies").bytecode)
    code[-20] ^= 1
    compiled = json.loads((build / "Tallies.json").read_text()) | {"bytecode": to_hex(code)}
    (build / "Tallies.json").write_text(json.dumps(compiled))
    with LocalFederation(clients=3, artifacts=build) as federation:
        reader = ChainReader(federation.contract)
        assert "Tallies" not in reader.read().contracts.values()
        address = to_hex(federation.contract.deploy_tallies(federation.owner).address)
        ledger = reader.read()
        assert [log.name for log in ledger.creation_of(address).logs] == ["Founded"]
        Archive(tmp_path, federation.contract).update()
        cause = f"the tallies of {federation.address} is no contract of any release"
        assert audit(History(ledger)).mismatches == chain_report(tmp_path).mismatches == [cause]


def replace_edges(federation, count):
    """Seats new keys in place of the first edges, as an owner would between two rounds."""
    for k in range(count):
        fund(federation.node, (key := Identity()).address)
        link = MemoryTransport(key.address, lambda edge: federation.edges[edge].handler)
        old = federation.edges[k].state
        storage = replace(old.storage, sealing_keys=MemoryStore())
        federation.edges[k] = Edge(key, old.contract, link, storage, consent=old.tallies.consent)
    roster, edges = federation.contract.registry, [e.identity.edge_keys for e in federation.edges]
    roster.amend(federation.owner, replace(roster.membership(), edges=edges))
    for edge in federation.edges:
        edge.announce_keys(edge.state.refresh())


@pytest.mark.parametrize(("replaced", "best"), [(1, 1), (2, 0)])
def test_the_best_model_is_dropped_when_the_contract_drops_it(replaced, best):
    with consortium() as (federation, tallies):
        train(federation)
        tallies.scores(answers(range(7)))
        replace_edges(federation, replaced)
        train(federation)
        tallies.contract.ask_for_scores(federation.owner)
        history = history_of(federation)
        assert history.standing == tallies.contract.standing(tallies.contract.status())
        assert (history.standing.best, audit(history).passed) == (best, True)
        assert ("The best is" in Pages(history, "", str).overview(1)) == bool(best)


def test_a_successors_tallies_go_on_from_its_predecessors(tmp_path):
    with consortium() as (old, tallies):
        train(old)
        tallies.scores(answers(range(7)))
        roster = roster_after(old, old.contract.address)
        old.contract.registry.retire(old.owner, roster.address)
        contract = FederationContract.deploy_on(roster, old.owner, SHIPPED, None)
        contract.deploy_tallies(old.owner)
        options = {"rpc": old.node.url, "restored": Restored(contract.address, old.parties)}
        with consortium(**options) as (new, tallies):
            state, status = old.edges[0].state, old.contract.status()
            model = Model(bytes(state.stored_model(status.model_hash)))
            new.publish(model, state.previous_model(status))
            train(new)
            assert tallies.scores(answers(range(7), is_better=False)).pooled

            history = history_of(new)
            (tally,) = history.tallies.values()
            assert (tally.name, tally.commits, tally.round) == ("tally 2", 2, 2)
            assert history.tallies_start.judges == tuple(e.identity.address for e in old.edges)
            assert history.standing == tallies.contract.standing(tallies.contract.status())
            assert audit(history).passed
            assert "The best is <b>model 1</b>" in Pages(history, "", str).overview(1)
            old.node.sent += new.node.sent
            Archive(tmp_path, contract).update()
    report = chain_report(tmp_path)
    assert (report.passed, report.tallies) == (True, 1)
    assert "the panel and the best model that the tallies took over" in report.unchecked
