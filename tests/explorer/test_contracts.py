"""The audit checks the contracts themselves: their code, their draws, and how they took over."""

import json
import shutil
from dataclasses import replace

import pytest

from fl_chain import LocalFederation
from fl_chain.chain import development
from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.archive import Archive
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.node import to_hex
from fl_chain.chain.roster import RosterContract
from fl_chain.explorer import ledger
from fl_chain.explorer.audit import audit
from fl_chain.explorer.history import History
from fl_chain.explorer.ledger import ChainReader, Ledger
from fl_chain.explorer.pages import Pages
from fl_chain.node import sealing_keys
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.model import Model
from fl_chain.simulation.federation import Restored
from tests.commands import command
from tests.explorer.chains import (
    UPDATES,
    chain_report,
    change_digit,
    editing,
    history_of,
    is_event,
    live,
    unsealed,
)


@pytest.mark.parametrize(
    ("name", "job"),
    [("SealedFederation", "federation"), ("Roster", "roster"), ("Watermarks", "watermarks")],
)
def test_a_look_alike_contract_fails(tmp_path, name, job):
    """It differs in one byte, which is in the hash of its sources, and so works just the same."""
    build, code = shutil.copytree(SHIPPED, tmp_path / "build"), bytearray(Artifact(name).bytecode)
    code[-20] ^= 1
    compiled = json.loads((build / f"{name}.json").read_text()) | {"bytecode": to_hex(code)}
    (build / f"{name}.json").write_text(json.dumps(compiled))
    with LocalFederation(clients=3, artifacts=build, distances="sealed") as federation:
        Archive(tmp_path, federation.contract).update()
        cause = f"the {job} of {federation.address} is no contract of any release"
        assert cause in audit(history_of(federation)).mismatches
        assert chain_report(tmp_path).mismatches == [cause]


def test_other_code_in_place_of_the_interpolator_fails():
    with LocalFederation(clients=3) as federation:
        federation.node.request(
            "anvil_setCode", to_hex(federation.contract.parts()["interpolator"]), "0x00"
        )
        status, text = command("audit", *live(federation))
        assert (status, "MISMATCH: the interpolator of" in text) == (1, True)


def test_a_run_cannot_claim_the_weaker_crowd_floor_of_version_1(folder):
    with editing(folder) as entries:
        for entry in entries:
            entry["logs"] = [log for log in entry["logs"] if not is_event(log, "Founded")]
    assert "the events are of version 1, but the code is not" in chain_report(folder).mismatches


def test_one_deployments_code_cannot_pass_for_anothers(folder):
    with editing(folder) as entries:
        rule, *_, watermarks = (entry for entry in entries if entry["created"])
        rule["created"], watermarks["created"] = watermarks["created"], rule["created"]
    assert f"{watermarks['hash']} is not the one that its sender" in command("audit", folder)[1]


def test_draws_are_followed_through_amendments_aborts_and_a_takeover(rng):
    with LocalFederation(clients=12, invited=6) as federation:
        contract, owner, seatings = federation.contract, federation.owner, {}

        def amend(removed, **counts):
            now = contract.registry.membership()
            clients = {id_: client for id_, client in now.clients.items() if id_ != removed}
            thresholds = replace(now.thresholds, **counts)
            contract.registry.amend(owner, replace(now, clients=clients, thresholds=thresholds))

        def play(commits):
            status = contract.status()
            updates = {id_: rng.normal(1, 0.1, 50) for id_ in range(2, 12) if commits}
            for id_ in updates:
                federation.clients[id_].fetch_model(status)
            federation.submit(updates)
            while federation.step().running:
                pass
            assert contract.status().commits == status.commits + commits
            seatings[status.round + 1] = contract.status().seating

        federation.aggregate(rng.normal(1, 0.1, (12, 50)))
        amend(0, clients=5, hostile=0)
        play(commits=False)
        amend(1, clients=7, hostile=1)
        play(commits=True)
        amend(2, clients=4, hostile=0)
        play(commits=False)
        amend(3, clients=6)
        play(commits=False)
        play(commits=False)  # with no amendment, so on the model's next draw
        history = history_of(federation)
        assert [len(seating.ids) for seating in seatings.values()] == [6, 6, 7, 7, 7]
        assert {number: history.rounds[number].seating for number in seatings} == seatings
        assert seatings[4].ids == seatings[5].ids != seatings[6].ids
        assert audit(history).passed

        roster = roster_after(federation, contract.address)
        contract.registry.retire(owner, roster.address)
        successor = FederationContract.deploy_on(roster, owner, SHIPPED, None)
        successor.open_round(owner)
        assert (
            History(ChainReader(successor).read()).rounds[7].seating == successor.status().seating
        )


def test_a_rounds_gas_has_its_edges_announcements_but_not_a_strangers(monkeypatch):
    monkeypatch.setattr(sealing_keys, "_ANNOUNCED_AT_ONCE", 2)
    with LocalFederation(clients=8) as federation:
        results = [federation.aggregate(UPDATES) for _ in range(2)]
        development.fund(federation.node, (stranger := Identity()).address)
        federation.contract.registry.announce(stranger, 1, [bytes(32)])
        rounds = history_of(federation).rounds.values()
        assert any(past.find("KeysAnnounced") for past in rounds)
        assert [past.gas for past in rounds] == [result.gas for result in results]


def roster_after(federation, predecessor):
    now = federation.contract.registry.membership()
    membership = replace(now, clients=dict(enumerate(now.clients.values())))  # ids have no gaps
    roster = RosterContract.deploy(federation.node, federation.owner, membership, "Spectral")
    roster.succeed(federation.owner, predecessor)
    return roster


@pytest.fixture(scope="module")
def succession():
    """A sealed federation that played two rounds, and its successor, which played the third."""
    with LocalFederation(clients=8, distances="sealed") as old:
        old.aggregate(UPDATES)
        old.aggregate(UPDATES)
        roster = roster_after(old, old.contract.address)
        old.contract.registry.retire(old.owner, roster.address)
        contract = FederationContract.deploy_on(roster, old.owner, SHIPPED, 10**9)
        restored = Restored(contract.address, old.parties)
        with LocalFederation(8, distances="sealed", rpc=old.node.url, restored=restored) as new:
            status = old.contract.status()
            memory = old.contract.sealed_status(status).memory_hash
            for edge in old.edges[:2]:  # too late to matter to the successor
                old.contract.vote_reset(edge.identity, 2, memory)
            kept = next(filter(None, (edge.state.memories.find(memory) for edge in old.edges)))
            for edge in new.edges:
                edge.state.memories.keep(2, kept)
            contract.vote_reset(new.edges[0].identity, 2, memory)  # one vote resets nothing
            state = old.edges[0].state
            model = Model(bytes(state.stored_model(status.model_hash)))
            new.publish(model, state.previous_model(status))
            assert new.aggregate(UPDATES).round == 3
            yield old, new


def test_a_successor_goes_on_from_its_predecessor(succession, tmp_path):
    old, new = succession
    history = unsealed(new)
    report = audit(history)
    assert (report.mismatches, report.passed, report.rounds, report.verdicts) == ([], True, 1, 1)
    where = f"after round 2, with 2 models; the earlier rounds are in the contract {old.address}"
    assert where in command("audit", *live(new))[1]
    assert "it has retired, for the federation with" in command("audit", *live(old))[1]
    assert old.address in Pages(history, "a title", str).overview(1)

    old.node.sent += new.node.sent
    Archive(tmp_path, FederationContract(old.node, new.contract.address)).update()
    report = audit(History(Ledger.of_folder(tmp_path)))
    assert (report.mismatches, report.sealed_verdicts) == ([], 1)
    assert any("how the predecessor ended" in what for what in report.unchecked)


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ({"TookOver": -1, "RoundOpened": 65}, "it ended on the model"),
        ({"TookOver": 129}, "did not end after round 2 with 0"),
        ({"VerdictFixed": 138}, "the verdict rests on another memory"),
    ],
)
def test_a_successor_that_began_elsewhere_fails(succession, monkeypatch, places, cause):
    new, entry_of = succession[1], ledger.entry_of

    def altered(*arguments):
        entry = entry_of(*arguments)
        for log in (log for log in entry["logs"] if log["address"] == new.address.lower()):
            for place in (place for name, place in places.items() if is_event(log, name)):
                log["data"] = change_digit(log["data"], place)
        return entry

    monkeypatch.setattr(ledger, "entry_of", altered)
    mismatches = audit(history_of(new)).mismatches
    assert any(cause in mismatch for mismatch in mismatches), mismatches


def test_a_made_up_predecessor_cannot_slip_in_a_model():
    """The owner's own contract answers every call with a status that has the model of its choice.
    The successor's code is genuine, and takes that for a federation of version 1."""
    with LocalFederation(clients=3) as federation:
        node, fake, model = federation.node, b"\x66" * 20, b"\x77" * 32
        data = Artifact("Federation").encode_call("status")
        call = {"to": federation.address, "data": to_hex(data)}
        status = bytearray.fromhex(node.request("eth_call", call, "latest")[2:])
        status[4 * 32 : 5 * 32] = model
        status[10 * 32 : 12 * 32] = bytes(64)  # it has stopped: no more models are wanted
        status[:32] = (999).to_bytes(
            32, "big"
        )  # its round; and as its roster, one that vouches for it
        size = len(status).to_bytes(2, "big").hex()
        node.request("anvil_setCode", to_hex(fake), f"0x61{size}80600b5f395ff300{status.hex()}")
        asked = Artifact("Roster").encode_call("federation").hex()  # all else reverts
        vouching = f"0x5f3560e01c63{asked}146011575f5ffd5b73{fake.hex()}5f5260205ff3"
        node.request("anvil_setCode", to_hex(status[12:32]), vouching)
        roster = roster_after(federation, fake)
        contract = FederationContract.deploy_on(roster, federation.owner, SHIPPED, None)
        assert contract.status().model_hash == model
        status, text = command("audit", "--rpc", node.url, "--contract", to_hex(contract.address))
        assert (status, "MISMATCH: the predecessor 0x6666" in text) == (1, True), text
