"""Moving a federation to new contracts: from a sealed one, a public one, and one of version 1."""

import copy

import brownie
import pytest

from fl_chain.chain.abi import SHIPPED, Artifact
from tests import plain
from tests.contracts.table import (
    COMMITTED,
    FIRST_MODEL,
    IDLE,
    MEMORY,
    NEXT_MODEL,
    NO_MEMORY,
    ONE,
    OPENING,
    SealedTable,
    Table,
    amendment,
    builtin,
    deploy_code,
    deploy_public,
    deploy_roster,
    deploy_sealed,
    reverts,
    serve,
)

TABLE = SealedTable
TRAP = b"\x66" * 32


class FirstVersion(Table):
    """Runs the code that version 1 deployed."""

    def deploy(self):
        def create(name, *args):
            artifact = Artifact(name, SHIPPED / "v1")
            return deploy_code(name, artifact.abi, artifact.bytecode, *args)

        terms, edges, *rest = self.first_amendment
        first = (terms, [(edge.address, key) for edge, key in edges], *rest)
        roster = create("Roster", (self.t, self.e, 1000 * ONE, self.rule.address), first)
        return serve(roster, create("Federation", roster.address)), roster

    def deal(self):
        self.packed = self.measurements.pack_rows()
        self.shares = plain.shamir(self.rng, self.packed, 2 * self.t, len(self.edges))


def next_roster(table, predecessor=None):
    roster = deploy_roster(table.rule, table.first_amendment)
    roster.succeed(predecessor or table.contract, table.by_owner)
    return roster


def take_over(table, roster, kind=SealedTable):
    """The same parties, at a new federation that `roster` serves."""
    successor = copy.copy(table)
    successor.__class__, successor.norms = kind, [kind.norm] * len(table.clients)
    successor.contract, successor.roster = serve(roster, kind.create(roster)), roster
    return successor


def check_goes_on(successor, predecessor):
    """After one committed round and one aborted."""
    contract, status = successor.contract, successor.status
    logged = builtin(list(contract.tx.events["TookOver"].values()))
    assert logged == [2, predecessor.contract.address, 1, NEXT_MODEL]
    assert contract.PREDECESSOR() == successor.roster.predecessor() == predecessor.contract
    assert (status["number"], status["commits"], status["phase"]) == (2, 1, IDLE)
    assert (bytes(status["modelHash"]), contract.modelBytes()) == (NEXT_MODEL, 100)
    with reverts("ModelAlreadyPublished"):
        contract.publishModel(TRAP, 100, successor.by_owner)
    assert successor.play_to(COMMITTED).events["ModelCommitted"]["round"] == 3


@pytest.mark.parametrize(
    ("earlier", "later"), [(SealedTable, SealedTable), (Table, SealedTable), (SealedTable, Table)]
)
def test_a_successor_goes_on_with_the_model_the_numbers_and_any_memory(table, rng, earlier, later):
    table = table if earlier is SealedTable else Table(rng, brownie.Mean)
    table.play_to(COMMITTED)
    table.open()
    table.abort()
    roster = next_roster(table)
    assert table.roster.retire(roster, table.by_owner).events["Retired"]["successor"] == roster
    successor = take_over(table, roster, later)
    if later is SealedTable:
        status = successor.sealed_status
        kept = (MEMORY, FIRST_MODEL) if earlier is SealedTable else (NO_MEMORY, bytes(32))
        assert (status["memoryHash"], status["previousModel"]) == kept
    check_goes_on(successor, table)


def test_another_rule_gets_none_of_the_memory(table):
    table.play_to(COMMITTED)
    table = copy.copy(table)
    table.rule = brownie.Spectral.deploy(table.by_owner)
    roster = next_roster(table)
    table.roster.retire(roster, table.by_owner)
    status = take_over(table, roster).sealed_status
    assert (status["memoryHash"], status["previousModel"]) == (NO_MEMORY, FIRST_MODEL)


def test_version_1_is_succeeded_once_it_has_stopped_between_rounds(table, rng):
    table = FirstVersion(rng, brownie.Mean)
    table.play_to(COMMITTED)
    roster = next_roster(table)
    with reverts("NotTheSuccessor"):
        deploy_sealed(roster)
    table.open()
    table.roster.amend(amendment(table.edges, models=1), table.by_owner)
    with reverts("NotTheSuccessor"):
        deploy_sealed(roster)
    table.abort()
    successor = take_over(table, roster)
    assert successor.sealed_status["memoryHash"] == NO_MEMORY
    check_goes_on(successor, table)


def test_a_retired_federation_ends_its_round_and_never_opens_another(table):
    table.play_to(OPENING)
    roster = next_roster(table)
    table.roster.retire(roster, table.by_owner)
    with reverts("NotTheSuccessor"):  # the round's sum may be open
        deploy_sealed(roster)
    table.play_to(COMMITTED)
    table.roster.amend(amendment(table.edges, models=2000), table.by_owner)
    for sender in (table.by_owner, table.by(0)):
        with reverts("AlreadyRetired"):
            table.contract.openRound(sender)
    assert bytes(take_over(table, roster).status["modelHash"]) == NEXT_MODEL


def test_the_owner_gets_no_second_successor(table):
    table.play_to(COMMITTED)
    chosen, other = next_roster(table), next_roster(table)
    table.roster.amend(amendment(table.edges, models=1), table.by_owner)
    with reverts("NotTheSuccessor"):  # only version 1 gets away with stopping
        deploy_sealed(other)
    table.roster.retire(chosen, table.by_owner)
    with reverts("NotTheSuccessor"):
        deploy_public(other)
    with reverts("AlreadyRetired"):
        table.roster.retire(other, table.by_owner)

    double = deploy_public(chosen)
    take_over(table, chosen)
    with reverts("AlreadyServing"):
        serve(chosen, double)
    with reverts("NotTheFederation"):
        double.openRound(table.by_owner)


def test_only_the_owner_arranges_a_succession_and_only_before_serving(table):
    roster = deploy_roster(table.rule, table.first_amendment)
    for call in (roster.succeed, table.roster.retire):
        with reverts("OwnableUnauthorizedAccount"):
            call(roster, table.by(0))
        with reverts("BadMember"):
            call(brownie.ZERO_ADDRESS, table.by_owner)
    with reverts("AlreadyServing"):
        table.roster.succeed(table.contract, table.by_owner)


def test_nothing_takes_over_from_a_double_that_the_retired_roster_never_served(table):
    """Otherwise the owner could go on from a model of its own, or from one whose sum is open."""
    double = deploy_sealed(table.roster)
    double.publishModel(TRAP, 100, table.by_owner)
    roster = next_roster(table, double)
    table.roster.retire(roster, table.by_owner)
    with reverts("NotTheSuccessor"):
        deploy_sealed(roster)


@pytest.mark.parametrize("source", ["nothing", "a decoy"])
def test_a_roster_serves_only_a_federation_that_took_over_from_its_predecessor(table, source):
    """Otherwise the owner could fill in its own model, and name the true predecessor afterwards."""
    roster = deploy_roster(table.rule, table.first_amendment)
    table.roster.retire(roster, table.by_owner)
    if source == "a decoy":
        decoy, its_roster = table.deploy()
        decoy.publishModel(TRAP, 100, table.by_owner)
        its_roster.retire(roster, table.by_owner)
        roster.succeed(decoy, table.by_owner)
    impostor = deploy_sealed(roster)
    roster.succeed(table.contract, table.by_owner)
    with reverts("WrongPredecessor"):
        serve(roster, impostor)
    assert take_over(table, roster).contract.PREDECESSOR() == table.contract
