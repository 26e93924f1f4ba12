"""The federations' sizes and interfaces, and the two contracts that do their arithmetic."""

import brownie
import pytest
from eth_hash.auto import keccak

from fl_chain.chain.abi import SHIPPED, Artifact
from tests import plain
from tests.contracts.table import (
    FILTERING,
    OPENING,
    RESOLVING,
    Table,
    builtin,
    deploy_public,
    deploy_sealed,
    reverts,
)

MAX_CODE_BYTES = 24_576  # EIP-170
MAX_CREATION_BYTES = 49_152  # EIP-3860
FEDERATIONS = ["Federation", "SealedFederation"]


def entries(abi, kind):
    return {entry["name"]: entry for entry in abi if entry["type"] == kind}


@pytest.mark.parametrize("create", [deploy_public, deploy_sealed])
def test_a_federation_has_4096_bytes_to_spare(table, create):
    assert MAX_CODE_BYTES - len(brownie.web3.eth.get_code(create(table.roster).address)) >= 4096


@pytest.mark.parametrize("name", FEDERATIONS)
def test_a_federations_creation_code_has_room_for_twice_that(name):
    assert MAX_CREATION_BYTES - len(Artifact(name).encode_deployment()) >= 2 * 4096


@pytest.mark.parametrize("name", FEDERATIONS)
def test_the_interface_declares_every_function_of_a_federation(name):
    implemented = entries(getattr(brownie, name).abi, "function")
    del implemented["eip712Domain"]
    assert entries(getattr(brownie.interface, f"I{name}").abi, "function") == implemented


def without_solidity_types(value):
    if isinstance(value, dict):
        return {k: without_solidity_types(v) for k, v in value.items() if k != "internalType"}
    return list(map(without_solidity_types, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("Federation", {"InvalidShortString"}),
        ("Roster", {"seat"}),  # only its own federation calls it
        ("Watermarks", {"register", "labels", "open", "leaf", "WrongOpening"}),  # they were forged
    ],
)
def test_the_abi_of_version_1_still_holds(name, changed):
    present = without_solidity_types(Artifact(name).abi)
    earlier = without_solidity_types(Artifact(name, SHIPPED / "v1").abi)
    assert {entry.get("name") for entry in earlier if entry not in present} == changed


@pytest.mark.parametrize(
    ("creator", "name"),
    [
        ("Federation", "Interpolator"),
        ("Federation", "Weigher"),
        ("SealedFederation", "Interpolator"),
    ],
)
def test_a_federations_abi_decodes_the_errors_of_what_it_created(creator, name):
    raised = entries(getattr(brownie, name).abi, "error")
    known = entries(getattr(brownie, creator).abi, "error")
    assert raised
    assert raised == {error: known.get(error) for error in raised}


@pytest.mark.parametrize(("name", "nonce"), [("Interpolator", 1), ("Weigher", 2)])
def test_what_federation_created_writes_nothing_but_the_rules_notes(table, name, nonce):
    created = keccak(b"\xd6\x94" + bytes.fromhex(table.contract.address[2:]) + bytes([nonce]))
    assert getattr(table.contract, name.upper())() == "0x" + created[12:].hex()
    abi = getattr(brownie, name).abi
    assert {entry["type"] for entry in abi} <= {"constructor", "error", "function"}
    functions = entries(abi, "function").values()
    writing = {f["name"] for f in functions if f["stateMutability"] not in ("view", "pure")}
    assert writing == ({"weigh"} if name == "Weigher" else set())


def test_forged_posts_that_the_interpolator_accepts_resolve_nothing_and_name_nobody(table):
    table.play_to(RESOLVING)
    for edge in range(5):
        table.post(edge)
    honest = table.agreement()
    table.shares = plain.shamir(table.rng, bytes(len(table.packed)), 2, 5)
    forged = table.agreement()
    hashes = [*map(keccak, table.shares[:4]), keccak(b"something else")]

    interpolator = brownie.Interpolator.at(table.contract.INTERPOLATOR())
    interpolator.reconstruct.transact(forged, hashes, table.anyone)
    assert not interpolator.fits(forged, hashes, 4)
    with reverts("WrongHash"):
        table.contract.resolve(1, forged, table.anyone)
    with reverts("WrongHash"):
        table.contract.challenge(1, forged, 4, table.anyone)
    event = table.contract.resolve(1, honest, table.anyone).events["DistancesReconstructed"]
    assert bytes(event["measurements"]) == table.packed


def test_an_edge_that_was_silent_between_two_posts_cannot_stand_in_an_agreement(table):
    table.play_to(RESOLVING)
    for edge in (0, 1, 3, 4):
        table.post(edge)
    for edges, witnesses in [([0, 1, 2], [3]), ([0, 1, 3], [2])]:
        with reverts("NotPosted: 2"):
            table.resolve(edges, witnesses)
    for edge in (2, 2**256 - 1):
        with reverts(f"NotPosted: {edge}"):
            table.contract.challenge(1, table.agreement([0, 1, 3], [4]), edge, table.anyone)


def test_a_verdict_given_straight_to_the_weigher_fixes_no_weights(table):
    table.play_to(FILTERING)
    verdict = ([9, 9, 9, 9, 0, 0], 1, [(5, 7)])
    answer = brownie.web3.codec.encode(
        ["bytes", "(uint256[],uint256,(uint256,uint256)[])"], [b"", verdict]
    )
    lineup = (table.roster.getSeating(0)[0], 6, 5, 1, 0b111111, 0b111111)
    weigher = brownie.Weigher.at(table.contract.WEIGHER())
    assert builtin(weigher.weigh.call(lineup, answer))[1:4] == [[5], [7], [4096] * 4 + [0, 0]]

    assert not weigher.weigh(lineup, answer, table.anyone).events
    assert table.contract.phase() == FILTERING
    assert table.roster.members(5, 1)[0][2] == 0
    table.filter()
    assert table.contract.phase() == OPENING


def test_only_the_federation_writes_the_rules_notes(rng):
    table = Table(rng, brownie.Spectral)
    weigher, ids = brownie.Weigher.at(table.contract.WEIGHER()), list(range(6))
    answer = brownie.web3.codec.encode(
        ["(uint256[],uint256,(uint256,uint256)[])", "(uint256,uint256[])"],
        [([1] * 6, 1, []), (7, [7] * 6)],
    )
    lineup = (table.roster.getSeating(0)[0], 6, 5, 1, 0b111111, 0b111111)
    weigher.weigh(lineup, answer, table.by_owner)
    assert builtin(weigher.notesOf(ids)) == [0, [0] * 6]

    written = table.play_to(OPENING).events["NotesWritten"]["notes"]
    common, notes = builtin(weigher.notesOf(ids))
    assert all(notes)
    assert bytes(written) == b"".join(word.to_bytes(32) for word in (common, *notes))


def test_the_signing_domain_is_published(table):
    domain = [b"\x0f", "fl-chain", "1", brownie.chain.id, table.contract.address, bytes(32), []]
    assert builtin(table.contract.eip712Domain()) == domain


def test_the_rule_is_called_by_federation_and_its_revert_is_passed_on(rng):
    table = Table(rng, brownie.CallerRule)
    table.play_to(FILTERING)
    with reverts(f"CalledBy: (?i:{table.contract.address})"):
        table.filter()
