"""The owner's tries at steering a draw whose seed it knows, and the enrolments of the past."""

import pytest
from eth_account import Account
from eth_hash.auto import keccak

from fl_chain.protocol.draw import draw
from tests.contracts.table import (
    COMMITTED,
    FIRST_MODEL,
    NEXT_MODEL,
    Table,
    address,
    amendment,
    builtin,
    deploy_public,
    deploy_roster,
    serve,
)

ENROLLED, INVITED = 24, 6


class DrawnTable(Table):
    """Its `clients` are those that the current round seats."""

    def __init__(self, rng, rule):
        super().__init__(rng, rule, clients=ENROLLED, invited=INVITED)
        self.keys = {client.address: client for client in self.clients}
        self.enrolment = [[i, client.address, 1] for i, client in enumerate(self.clients)]

    def start(self, rng):
        if hasattr(self, "keys"):
            self.clients = self.clients[:INVITED]
        super().start(rng)

    def seated(self):
        return builtin(self.roster.seated(self.round["seating"]))[2]

    def open(self):
        opened = super().open()
        self.clients = [self.keys.get(account) for _, account, _ in self.seated()]
        return opened

    def amend(self, clients=(), removed=(), **terms):
        change = amendment(self.edges, clients, removed, **{"invited": INVITED} | terms)
        return self.roster.amend(change, self.by_owner)


TABLE = DrawnTable


def drawn(enrolment, model, number, invited=INVITED):
    return [enrolment[place] for place in draw(len(enrolment), invited, model, number)]


def amended(enrolment, clients=(), removed=()):
    """The enrolment after an amendment. The last client takes a removed one's place."""
    places = {client[0]: place for place, client in enumerate(enrolment)}
    enrolment = list(enrolment)
    for id_ in removed:
        places[enrolment[-1][0]] = places[id_]
        enrolment[places[id_]] = enrolment[-1]
        enrolment.pop()
    return list(({c[0]: c for c in enrolment} | {c[0]: list(c) for c in clients}).values())


def steering(way):
    """An amendment that would change who sits in round 2, were it to hold at once."""
    places = draw(ENROLLED, INVITED, NEXT_MODEL, 2)
    return {
        "removal": {"removed": draw(ENROLLED - 3, INVITED, NEXT_MODEL, 2)[:3]},
        "enrolment": {"clients": [(ENROLLED + i, address(1 + i), 1) for i in range(9)]},
        "rekeying": {"clients": [(id_, address(1 + id_), 7) for id_ in places]},
        "invited and f": {"invited": 3, "f": 0},
    }[way]


@pytest.mark.parametrize("way", ["removal", "enrolment", "rekeying", "invited and f"])
def test_an_amendment_changes_no_draw_whose_seed_may_be_known(table, way):
    change = steering(way)
    later = amended(table.enrolment, change.get("clients", ()), change.get("removed", ()))
    invited, honest = change.get("invited", INVITED), drawn(table.enrolment, NEXT_MODEL, 2)
    assert drawn(later, NEXT_MODEL, 2, invited) != honest

    table.open()
    table.amend(**change)  # an edge knows the next model before it is committed
    table.play_to(COMMITTED)
    table.open()
    assert table.seated() == honest
    seating = builtin(table.roster.getSeating(table.round["seating"]))
    assert (seating[1], seating[3], seating[4][:2]) == (INVITED, 4, [1, INVITED])

    table.abort()  # which makes no new seed, so the amendment still waits
    table.open()
    assert table.seated() == drawn(table.enrolment, NEXT_MODEL, 3)
    table.play_to(COMMITTED)
    table.open()
    assert table.seated() == drawn(later, NEXT_MODEL, 4, invited)


def burn_rounds(table, count):
    """The owner aborts rounds, under deadlines that no client can meet."""
    table.amend(seconds=(1, 1, 1))
    for _ in range(count):
        table.open()
        table.abort()


def test_the_owner_gets_no_other_draw_by_aborting_rounds_under_terms_of_its_own(table):
    table.play_to(COMMITTED)
    burn_rounds(table, 3)
    table.amend()
    table.open()
    assert table.seated() == drawn(table.enrolment, NEXT_MODEL, 2)
    table.abort()  # these clients are really gone, so others must get their turn
    table.open()
    assert table.seated() == drawn(table.enrolment, NEXT_MODEL, 3)


@pytest.mark.parametrize("burnt", [0, 2])
def test_nor_by_moving_to_a_successor_with_the_same_enrolment(table, burnt):
    table.play_to(COMMITTED)
    burn_rounds(table, burnt)
    for _ in range(2):
        roster = deploy_roster(table.rule, table.first_amendment)
        roster.succeed(table.contract, table.by_owner)
        table.roster.retire(roster, table.by_owner)
        table.contract, table.roster = serve(roster, deploy_public(roster)), roster
    table.open()
    assert table.seated() == drawn(table.enrolment, NEXT_MODEL, 2)


def test_an_enrolment_that_fits_one_round_is_seated_at_once(table):
    """So the owner can end the aborts of a frozen enrolment whose clients are gone."""
    table.open()
    assert table.seated() == drawn(table.enrolment, FIRST_MODEL, 1)
    table.abort()
    table.amend(removed=range(INVITED, ENROLLED))
    table.open()
    assert sorted(table.seated()) == table.enrolment[:INVITED]
    assert builtin(table.roster.originOf(table.round["seating"]))[:2] == [2, INVITED]

    table.amend([(ENROLLED, Account.create().address, 1)])
    table.play_to(COMMITTED)
    table.open()
    assert sorted(table.seated()) == table.enrolment[:INVITED]


def test_every_seating_tells_its_enrolment_after_any_amendments(table, rng):
    roster, enrolment, next_id = table.roster, table.enrolment, ENROLLED
    origins = [(0, enrolment, b"{}")]
    for step in range(14):
        ids = rng.permutation([client[0] for client in enrolment]).tolist()
        removed = ids[: rng.integers(min(7, len(ids) - INVITED))]
        added = list(range(next_id, next_id + rng.integers(7)))
        # Some are rekeyed twice, or as soon as they are enrolled.
        rekeyed = rng.choice(ids[len(removed) :] + added * 3, rng.integers(5)).tolist()
        clients = [
            (id_, address(100 * step + i + 1), i + 1) for i, id_ in enumerate(added + rekeyed)
        ]
        change = (*amendment(table.edges, clients, removed, invited=INVITED)[:4], rng.bytes(9))
        roster.amend(change, table.by_owner)
        enrolment, next_id = amended(enrolment, clients, removed), next_id + len(added)
        origins.append((len(origins), enrolment, change[4]))
        if step % 4 == 1:  # all these rounds are on one model, and use the first's enrolment
            table.open()
            table.abort()
            assert table.seated() == drawn(origins[2][1], FIRST_MODEL, 1)
            origins.append((*origins[2][:2], change[4]))

    for index, (made_by, enrolment, settings) in enumerate(origins):
        assert builtin(roster.originOf(index)) == [made_by, len(enrolment), keccak(settings)[:24]]
        assert builtin(roster.enrolmentOf(index, 0, 2**256 - 1)) == enrolment
    for first, count in [(3, 2), (len(enrolment) - 1, 5), (2**256 - 1, 1), (0, 0)]:
        assert builtin(roster.enrolmentOf(index, first, count)) == enrolment[first:][:count]
