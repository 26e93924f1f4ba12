import brownie
import pytest
from brownie import accounts

from tests.contracts.table import FIRST_MODEL, IDLE, RELAY, RESOLVE, UPLOAD, builtin, reverts, terms


def address(number):
    return f"0x{number:040x}"


def deploy(edges=5, clients=6, rule="Mean", **changes):
    edges = range(1, edges + 1) if isinstance(edges, int) else edges
    clients = [(c, 1) for c in range(101, clients + 101)] if isinstance(clients, int) else clients
    return brownie.Federation.deploy(
        terms(getattr(brownie, rule).deploy({"from": accounts[0]}), **changes),
        [(address(edge), b"\x07" * 32) for edge in edges],
        [(address(client), size) for client, size in clients],
        {"from": accounts[0]},
    )


def test_roster_gives_back_the_terms_and_members(table):
    given, edges, clients = builtin(table.contract.roster())
    assert given == list(terms(table.rule.address))
    assert [edge[0] for edge in edges] == list(table.edges)
    assert clients == [[client.address, 1, 0, 0] for client in table.clients]
    assert table.contract.OWNER() == table.owner
    assert table.contract.phase() == IDLE
    assert builtin(table.contract.eip712Domain())[1:3] == ["fl-chain", "1"]


def test_the_largest_federation_deploys_in_one_transaction():
    assert len(deploy(edges=64, clients=100, f=33).roster()[2]) == 100


def test_the_contract_fits_a_real_chain(table):
    assert len(brownie.web3.eth.get_code(table.contract.address)) <= 24_576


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
        ("BadClientCount: 9, 3", {"clients": 9, "f": 3}),
        ("BadClientCount: 101, 1", {"clients": 101}),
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
        deploy(**changes)


def test_only_the_owner_publishes_a_model_and_only_once(table):
    contract, owner = table.contract, {"from": table.owner}
    with reverts("NotTheOwner"):
        contract.publishModel(FIRST_MODEL, table.by(0))
    with reverts("NoModel"):
        contract.publishModel(bytes(32), owner)
    event = contract.publishModel(FIRST_MODEL, owner).events["ModelCommitted"]
    assert (event["round"], bytes(event["modelHash"])) == (0, FIRST_MODEL)
    assert bytes(contract.modelHash()) == FIRST_MODEL
    with reverts("ModelAlreadyPublished"):
        contract.publishModel(b"\x09" * 32, owner)
