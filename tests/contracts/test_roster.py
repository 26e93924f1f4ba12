from collections import Counter

import brownie
import pytest
from brownie import accounts

from tests.contracts.table import (
    COMMITTED,
    FIRST_MODEL,
    IDLE,
    ONE,
    RELAY,
    RESOLVE,
    RESOLVING,
    UPLOAD,
    address,
    amendment,
    builtin,
    deploy,
    hash_of,
    reverts,
    skip,
)


def federation(edges=5, clients=6, t=1, e=1, max_norm=ONE, **terms):
    edges = range(1, edges + 1) if isinstance(edges, int) else edges
    clients = [(c, 1) for c in range(101, clients + 101)] if isinstance(clients, int) else clients
    enrolled = [(i, address(client), size) for i, (client, size) in enumerate(clients)]
    first = amendment(list(map(address, edges)), enrolled, **terms)
    return deploy(brownie.Mean.deploy({"from": accounts[0]}), first, t, e, max_norm)


def seated(table):
    _, edges, clients = builtin(table.roster.seated(table.round["seating"]))
    return [account for account, _ in edges], [(id_, account) for id_, account, _ in clients]


def test_roster_gives_back_the_terms_and_members(table):
    seating = builtin(table.roster.getSeating(0))
    assert seating[1:] == [6, 5, 4, [1, 100, UPLOAD, RELAY, RESOLVE, 1000]]
    assert seated(table) == (
        list(table.edges),
        [(i, c.address) for i, c in enumerate(table.clients)],
    )
    assert builtin(table.roster.charter()) == [1, 1, 1000 * ONE, table.rule.address]
    assert (table.roster.owner(), bytes(table.roster.settings())) == (table.owner, b"{}")
    assert table.contract.phase() == IDLE
    assert builtin(table.contract.eip712Domain())[1:3] == ["fl-chain", "1"]


def test_the_largest_round_deploys_within_a_real_chains_limits():
    contracts = federation(edges=64, clients=100, f=33)
    assert len(contracts[1].seated(0)[2]) == 100
    assert all(len(brownie.web3.eth.get_code(c.address)) <= 24_576 for c in contracts)


FIVE = [(c, 1) for c in range(101, 106)]


@pytest.mark.parametrize(
    ("error", "changes"),
    [
        ("BadEdgeCount: 4, 1, 1", {"edges": 4}),
        ("BadEdgeCount: 65, 1, 1", {"edges": 65}),
        ("BadEdgeCount: 5, 0, 0", {"t": 0, "e": 0}),
        ("BadEdgeCount: 9, 1, 2", {"edges": 9, "e": 2}),
        ("TooManySeeds: 528", {"edges": 33, "t": 2}),
        ("BadClientCount: 4, 1", {"clients": 4}),
        ("BadClientCount: 4, 1", {"invited": 4}),
        ("BadClientCount: 9, 3", {"clients": 9, "f": 3}),
        ("BadClientCount: 101, 1", {"clients": 101, "invited": 101}),
        ("BadMember", {"edges": [1, 2, 3, 4, 1]}),
        ("BadMember", {"edges": [1, 2, 3, 4, 0]}),
        ("BadMember", {"clients": [*FIVE, (101, 1)]}),
        ("BadMember", {"clients": [*FIVE, (0, 1)]}),
        ("BadMember", {"clients": [*FIVE, (106, 0)]}),
        ("ZeroLimit", {"max_norm": 0}),
        ("ZeroLimit", {"seconds": (0, RELAY, RESOLVE)}),
        ("ZeroLimit", {"seconds": (UPLOAD, 0, RESOLVE)}),
        ("ZeroLimit", {"seconds": (UPLOAD, RELAY, 0)}),
    ],
)
def test_unsafe_terms_are_refused(error, changes):
    with reverts(error):
        federation(**changes)


def test_only_the_owner_publishes_a_model_and_only_once(table):
    contract, owner = table.contract, {"from": table.owner}
    with reverts("NotTheOwner"):
        contract.publishModel(FIRST_MODEL, 80, table.by(0))
    with reverts("NoModel"):
        contract.publishModel(bytes(32), 80, owner)
    event = contract.publishModel(FIRST_MODEL, 80, owner).events["ModelCommitted"]
    assert (event["round"], bytes(event["modelHash"])) == (0, FIRST_MODEL)
    assert (bytes(contract.modelHash()), contract.modelBytes()) == (FIRST_MODEL, 80)
    with reverts("ModelAlreadyPublished"):
        contract.publishModel(b"\x09" * 32, 80, owner)


def test_an_amendment_holds_from_the_next_round_on(table):
    table.play_to(RESOLVING)
    before, edges = seated(table), [accounts[7], *table.edges[1:]]
    clients = [(2, address(2), 1), (6, address(6), 1)]
    change = amendment(edges, clients, removed=[0], seconds=(5, 5, 5))
    table.roster.amend(change, {"from": table.owner})
    skip(10)
    table.play_to(COMMITTED)  # by the old edges, and within the old deadlines
    assert seated(table) == before

    with reverts("NotAnEdge"):
        table.contract.openRound(table.by(0))
    table.edges = edges
    table.open()
    kept = [(i, table.clients[i].address) for i in (1, 3, 4, 5)]
    assert (seated(table)[0], sorted(seated(table)[1])) == (
        edges,
        sorted(kept + [c[:2] for c in clients]),
    )
    assert [member[4] != 0 for member in builtin(table.roster.members(0, 2))] == [False, True]


def test_only_the_owner_amends_and_only_to_safe_terms(table):
    roster, owner, edges = table.roster, {"from": table.owner}, table.edges
    for error, change in [
        ("BadClientCount: 4, 1", amendment(edges, removed=[0, 1])),
        ("BadEdgeCount", amendment(edges[1:])),
        ("NotEnrolled: 0", amendment(edges, [(0, address(1), 1)], removed=[0])),
        ("NotEnrolled: 7", amendment(edges, [(7, address(1), 1)])),
        ("BadMember", amendment(edges, [(6, table.clients[0].address, 1)])),
    ]:
        with reverts(error):
            roster.amend(change, owner)
    with reverts("OwnableUnauthorizedAccount"):
        roster.amend(amendment(edges), table.by(0))
    with reverts("AlreadyServing"):
        roster.serve(table.owner, table.owner, owner)
    with reverts("NotTheFederation"):
        roster.note(0, True, owner)
    with reverts("NotTheFederation"):
        roster.seat(FIRST_MODEL, 1, 0, owner)


def test_the_owner_stops_the_rounds_and_lets_them_go_on(table):
    table.open()
    table.roster.amend(amendment(table.edges, models=0), {"from": table.owner})
    table.play_to(COMMITTED)
    with reverts("Stopped: 1"):
        table.contract.openRound(table.by(0))
    table.roster.amend(amendment(table.edges, models=2), {"from": table.owner})
    assert table.open().events["RoundOpened"]["round"] == 2


def test_each_round_draws_distinct_clients_at_a_cost_that_enrolment_does_not_raise():
    owner, gas, drawn = {"from": accounts[0]}, {}, Counter()
    for enrolled, rounds in ((12, 10), (100, 2)):
        contract, roster = federation(clients=enrolled, invited=6)
        contract.publishModel(FIRST_MODEL, 80, owner)
        for number in range(1, rounds + 1):
            gas[enrolled] = contract.openRound(owner).gas_used
            clients = builtin(roster.seated(contract.getRound(number)["seating"]))[2]
            assert len({account for _, account, _ in clients}) == 6
            assert all(int(account, 16) == 101 + id_ for id_, account, _ in clients)
            drawn.update(id_ for id_, _, _ in clients if enrolled == 12)
            skip(UPLOAD + 2 * RELAY + 1)
            contract.advance(number, owner)
    assert len(drawn) == 12
    assert gas[100] < 1.05 * gas[12]


def test_an_announcement_replaces_its_senders_last_and_nobody_elses(table, rng):
    def announce(sender, first_round, keys):
        sent = table.roster.announce(first_round, keys, {"from": sender})
        logged = [sender, first_round, keys]
        assert builtin(list(sent.events["KeysAnnounced"].values())) == logged
        return [sent.block_number, hash_of(first_round, *keys)[:24]]

    def found():
        return builtin(table.roster.announcements(table.edges[:3]))

    keys, none = [rng.bytes(32) for _ in range(16)], [0, bytes(24)]
    first, second = announce(table.edges[0], 1, keys), announce(table.edges[1], 2, keys)
    for intruder in (table.owner, table.stranger):
        announce(intruder, 1, keys[:1])
    assert found() == [first, second, none]
    withdrawn = announce(table.edges[0], 9, [])
    assert found() == [withdrawn, second, none]


def test_the_costliest_amendment_that_the_package_sends_fits_a_transaction():
    """It gives 100 clients new keys and removes 40 others."""
    edges = list(map(address, range(1, 65)))
    contract, roster = federation(edges=64, clients=100, f=33)
    added = [(i, address(101 + i), 1) for i in range(100, 180)]
    roster.amend(amendment(edges, added, f=33), {"from": accounts[0]})
    contract.publishModel(FIRST_MODEL, 80, {"from": accounts[0]})
    drawing = contract.openRound({"from": accounts[0]})

    # The 40 that fill the gaps are not rekeyed, so as many places change as can.
    rekeyed = [(i, address(1001 + i), 2) for i in range(40, 140)]
    change = (*amendment(edges, rekeyed, range(40), f=33)[:4], b"x" * 2000)
    gas = [roster.tx.gas_used, drawing.gas_used]
    gas.append(roster.amend(change, {"from": accounts[0]}).gas_used)
    assert max(gas) < 0.95 * 2**24
