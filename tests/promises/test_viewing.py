"""Who gets a sealed round's viewing key, how it is checked, and when it is erased."""

from dataclasses import replace

import pytest

from fl_chain.chain import development
from fl_chain.errors import Refusal
from fl_chain.node.consent import AnyTerms
from fl_chain.node.storage import Storage
from fl_chain.node.transport import GetModel, MemoryTransport
from fl_chain.node.viewing_keys import fetch_viewing_key
from fl_chain.protocol.ballot import judge_sealed
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.rules import RULES
from fl_chain.simulation import federation as simulation
from tests.promises.driving import restart, settle
from tests.promises.hostile import LyingEdge, turn

DAY = 86_400


class Auditors(AnyTerms):
    """An operator's file that agrees to any round, and lists these auditors."""

    def __init__(self, *accounts):
        self.accounts = accounts

    def approve(self, status):
        return self.accounts

    def is_auditor(self, account):
        return account in self.accounts


def link(federation, account):
    return MemoryTransport(account, lambda k: federation.edges[k].handler)


def fetch(federation, account, number, edges=range(5)):
    log, seating = federation.contract.round_log(number), federation.contract.status().seating
    (seal,) = [args["seal"] for args in log.args("RoundSealed")]
    hashes = {seat: log.manifest_hashes[seat] for seat in log.cohort}
    transport = link(federation, account)
    return fetch_viewing_key(transport, edges, number, seal, lambda key: key.fits(seating, hashes))


def test_only_a_rounds_own_edges_and_auditors_get_its_key(sealed, updates):
    early, late, stranger = (Identity().address for _ in range(3))
    file = Auditors(early)
    for k in range(5):
        restart(sealed, k, consent=file)
    first = sealed.aggregate(updates)
    file.accounts = (early, late)
    second = sealed.aggregate(updates)

    assert fetch(sealed, early, 1) == first.log.verdict.key
    assert fetch(sealed, sealed.edges[4].identity.address, 1) == first.log.verdict.key
    assert fetch(sealed, late, 2) == second.log.verdict.key
    for account in (late, sealed.owner.address, sealed.clients[0].identity.address):
        with pytest.raises(Refusal, match="was no edge or auditor in round 1"):
            fetch(sealed, account, 1)
    with pytest.raises(Refusal, match="not enrolled"):
        link(sealed, early).send(0, GetModel(bytes.fromhex(second.model_hash)))
    file.accounts = (late,)
    for account in (early, stranger):
        with pytest.raises(Refusal, match="not enrolled"):
            fetch(sealed, account, 1)


def test_a_key_gives_the_chains_ballot_and_no_changed_one_fits(sealed, updates):
    updates[3], updates[6] = -updates[3], None
    sealed.aggregate(updates)
    caller, seating = sealed.edges[4].identity.address, sealed.contract.status().seating
    turn(sealed.edges[0], LyingEdge)
    with pytest.raises(Refusal, match="does not fit the chain"):
        fetch(sealed, caller, 1, [0])
    key, log = fetch(sealed, caller, 1), sealed.contract.round_log(1)
    ballot = judge_sealed(RULES["spectral"], seating, key, log.measurements).ballot
    assert (ballot.hash, ballot.flagged) == (log.ballot_hash, [3])

    view = key.clients[0]
    changes = [{"seed": bytes(32)}, {"body_hash": bytes(32)}, {"norm": -1}]
    changes += [{"norm": view.norm + more} for more in (1, 2**96)]
    others = [{0: replace(view, **change)} for change in changes]
    others += [{0: key.clients[1], 1: view}, {6: view}, {200: view}]
    wrong = [replace(key, clients={**key.clients, **other}) for other in others]
    wrong += [replace(key, round=2), replace(key, clients={0: view})]
    assert [other.fits(seating, log.manifest_hashes) for other in wrong] == [False] * 10


def test_a_key_outlasts_a_restart_and_is_erased_when_its_time_is_up(
    request, monkeypatch, updates, tmp_path
):
    monkeypatch.setattr(simulation, "_FOR_GOOD", 3 * DAY)
    sealed = request.getfixturevalue("sealed")
    settle([restart(sealed, 1, storage=Storage.on_disk(tmp_path))])
    for _ in range(2):
        sealed.aggregate(updates)
        development.skip_time(sealed.node, DAY)

    edge, caller = restart(sealed, 1), sealed.edges[0].identity.address
    for kept in ([1, 2], [2], []):
        edge.step()
        edge.prune()
        assert sorted(int(path.name[0]) for path in (tmp_path / "viewing").iterdir()) == kept
        assert [fetch(sealed, caller, number, [1]).round for number in kept] == kept
        development.skip_time(sealed.node, DAY + 60)
    with pytest.raises(Refusal, match="holds no viewing key of round 2"):
        fetch(sealed, caller, 2, [1])
