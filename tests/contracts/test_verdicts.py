"""A sealed federation: failed proofs, the votes on the verdict, and the rule's memory."""

import brownie
import pytest

from tests import plain
from tests.contracts.table import (
    ABORTED,
    ATTESTING,
    COMMITTED,
    FILTERING,
    FIRST_MODEL,
    MEMORY,
    NEXT_MODEL,
    NO_MEMORY,
    OPENING,
    RECORDING,
    RESOLVING,
    VIEWING,
    WEIGHTS,
    SealedTable,
    amendment,
    ballot,
    builtin,
    deploy_code,
    hash_of,
    reverts,
)

TABLE = SealedTable
OTHER = b"\x66" * 32
FAILED = "wrap-around proof failed"


def logged(transaction, name, *fields):
    return [tuple(builtin(e[f]) for f in fields) for e in transaction.events if e.name == name]


def rejected(transaction):
    return logged(transaction, "ClientRejected", "client", "reason")


def test_a_sealed_federation_says_what_it_is(table):
    assert builtin(table.contract.kind()) == [2, True]
    assert logged(table.contract.tx, "Founded", "version", "isSealed") == [(2, True)]
    assert table.contract.VIEWING_SECONDS() == VIEWING


def test_a_norm_other_than_zero_is_never_recorded(table):
    table.open()
    batch = [table.manifest(client, norm) for client, norm in enumerate([1, 10**18, 2**256 - 1, 0])]
    sent = table.contract.record(1, batch, table.anyone)
    assert logged(sent, "ManifestSkipped", "reason") == [("norm out of range",)] * 3
    assert logged(sent, "ManifestRecorded", "client", "norm") == [(3, 0)]


def test_resolving_rejects_failed_proofs_by_seat_and_ignores_the_padded_values(table):
    cohort = [0, 2, 3, 4, 5]
    table.measurements = table.measurements.keep(cohort)
    table.measurements.squared_norms[:] = [0, 1, plain.P - 1, 2**60, 2**46]
    table.measurements.validity[1, 0], table.measurements.validity[4, 1] = 1, plain.P - 1
    table.play_to(ATTESTING)
    for edge in range(5):
        table.attest(edge, cohort)
    table.deal()
    assert rejected(table.play_to(FILTERING)) == [(2, FAILED), (5, FAILED)]
    assert [member[3] for member in builtin(table.roster.members(0, 6))] == [0, 0, 1, 0, 0, 1]
    for seat in (1, 2):  # absent, and rejected already
        with reverts("BadBallot"):
            table.judge(0, flagged=[seat])
    assert logged(table.weigh(), "RoundAborted", "reason") == [
        ("too few clients passed their proofs",)
    ]


class ShortChunks(SealedTable):
    """Has chunks of 160 bytes, so that client 4's validity values lie in two. The chunks that any
    charter gives happen to keep each pair together."""

    @staticmethod
    def create(roster):
        push_share_bytes, code = f"62{128_000:06x}", brownie.SealedFederation.bytecode
        assert code.count(push_share_bytes) == 1
        code = code.replace(push_share_bytes, f"62{3 * 160:06x}")
        abi = brownie.SealedFederation.abi
        return deploy_code("SealedFederation", abi, code, roster.address, VIEWING)


def test_a_client_whose_validity_values_straddle_chunks_is_rejected_once(rng):
    table = ShortChunks(rng, brownie.Mean)
    assert table.contract.CHUNK_BYTES() == 160
    for values, order, rejecting in [
        ((1, 0), (1, 0), 0),
        ((0, 1), (0, 1), 1),
        ((1, 1), (1, 0), 1),
        ((0, 0), (0, 1), None),
    ]:
        table.measurements.validity[4] = values
        table.play_to(RESOLVING)
        for edge in range(4):
            table.post(edge)
        for chunk in order:
            assert rejected(table.resolve(chunk=chunk)) == [(4, FAILED)] * (chunk == rejecting)
        if rejecting is not None:
            table.abort()
    assert table.roster.members(4, 1)[0][3] == 3
    assert logged(table.weigh(flagged=[4]), "ClientFlagged", "client") == [(4,)]


def test_e_plus_one_equal_votes_fix_the_verdict(table):
    verdict = {"too_short": [1], "too_long": [3], "flagged": [5]}
    ballot_hash = hash_of(*ballot(**verdict))
    table.play_to(FILTERING)
    first = table.judge(3, **verdict)
    assert list(first.events.keys()) == ["VerdictVoted"]
    assert logged(first, "VerdictVoted", "edge", "ballotHash") == [(3, ballot_hash)]
    assert (table.sealed_status["judged"], any(table.status["weightsHash"])) == (1 << 3, False)

    second = table.judge(1, **verdict)
    fields = ("ballotHash", "weightsHash", "memoryHash", "nextMemory")
    assert logged(second, "VerdictFixed", *fields) == [(ballot_hash, WEIGHTS, NO_MEMORY, MEMORY)]
    assert rejected(second) == [(1, "direction too short"), (3, "direction too long")]
    flags = logged(second, "ClientFlagged", "client", "account", "score")
    assert flags == [(5, table.clients[5].address, 0)]
    assert logged(second, "FilteringWeakened", "filtering", "accepted") == [("degraded", 4)]
    assert (table.contract.phase(), bytes(table.status["weightsHash"])) == (OPENING, WEIGHTS)
    assert table.round["named"] == 0  # three edges were silent
    counts = [member[2:4] for member in builtin(table.roster.members(0, 6))]
    assert counts == [[0, 0], [0, 1], [0, 0], [0, 1], [0, 0], [1, 0]]
    with reverts("WrongPhase"):
        table.judge(0, weights=OTHER)


@pytest.mark.parametrize(
    "lie",
    [
        {"too_short": [0]},
        {"too_long": [0]},
        {"flagged": [0]},
        {"weights": OTHER},
        {"weights": bytes(32)},
        {"memory": OTHER},
    ],
    ids=["too short", "too long", "flagged", "weights", "abort", "memory"],
)
def test_a_ballot_that_differs_anywhere_counts_for_nothing_and_names_its_edge(table, lie):
    table.play_to(FILTERING)
    table.judge(0)
    assert list(table.judge(4, **lie).events.keys()) == ["VerdictVoted"]
    deciding = table.judge(2)
    assert list(deciding.events.keys()) == ["VerdictVoted", "EdgeNamed", "VerdictFixed"]
    named = logged(deciding, "EdgeNamed", "edge", "account", "reason")
    assert named == [(4, table.edges[4], "voted for a wrong verdict")]
    assert (table.round["named"], bytes(table.status["weightsHash"])) == (1 << 4, WEIGHTS)


def test_e_liars_that_agree_fix_nothing_and_each_is_named_once(rng):
    table = SealedTable(rng, brownie.Mean, edges=9, t=2, e=2)
    table.play_to(RESOLVING)
    table.post(8, table.shares[0])
    table.play_to(FILTERING)
    table.contract.challenge(1, table.agreement(), 8, table.anyone)
    table.judge(7, weights=OTHER)
    assert "VerdictFixed" not in table.judge(8, weights=OTHER).events
    assert logged(table.weigh(), "EdgeNamed", "edge") == [(7,)]
    assert table.members(table.round["named"]) == [7, 8]


def test_a_vote_is_an_edges_own_once_and_of_what_the_round_holds(table):
    vote = table.contract.voteVerdict
    table.play_to(RESOLVING)
    with reverts(f"WrongPhase: {RESOLVING}, {FILTERING}"):
        table.judge(0)
    table.play_to(FILTERING)
    basis = table.basis()
    with reverts("WrongRound: 2, 1"):
        vote(2, *basis, ballot(), table.by(0))
    with reverts("NotAnEdge"):
        vote(1, *basis, ballot(), table.by_owner)
    for wrong in range(3):
        with reverts("WrongHash"):
            vote(1, *basis[:wrong], OTHER, *basis[wrong + 1 :], ballot(), table.by(0))
    sets = ["too_short", "too_long", "flagged"]
    for i, name in enumerate(sets):
        for verdict in ({name: [6]}, {name: [127]}, {name: [0], sets[i - 1]: [0]}):
            with reverts("BadBallot"):
                table.judge(0, **verdict)
    table.judge(0)
    for verdict in ({}, {"weights": OTHER}):
        with reverts("AlreadyDone: 0"):
            table.judge(0, **verdict)


def test_an_earlier_rounds_ballot_neither_counts_nor_names_its_edge(table):
    table.play_to(FILTERING)
    table.judge(2)
    table.judge(3, weights=OTHER)
    table.abort()
    table.play_to(FILTERING)
    assert table.sealed_status["judged"] == 0
    assert "VerdictFixed" not in table.judge(0).events
    assert "VerdictFixed" in table.judge(1).events
    assert [table.contract.getRound(number)["named"] for number in (1, 2)] == [0, 0]


@pytest.mark.parametrize("change", ["nothing", "size", "f", "edges", "cohort", "measurements"])
def test_a_vote_from_another_branch_of_the_chain_reverts_and_so_names_nobody(table, change):
    """The owner has the round played again with a change, and sends an honest vote once more."""

    def play(batch, cohort):
        table.contract.record(1, batch, table.anyone)
        for edge in range(3 if len(cohort) == 6 else 5):
            table.attest(edge, cohort)
        table.measurements = table.measurements.keep(cohort)
        table.deal()
        table.play_to(FILTERING)

    table.open()
    batch, honest = [table.manifest(client) for client in range(6)], table.by(0)
    play(batch, list(range(6)))
    vote = (1, *table.basis(), ballot(flagged=[0]), honest)

    brownie.chain.revert()
    table.number = 0
    table.edges = table.edges[::-1] if change == "edges" else table.edges
    client = (0, table.clients[0].address, 1 + (change == "size"))
    table.roster.amend(amendment(table.edges, [client], f=int(change != "f")), table.by_owner)
    table.measurements.squared_norms[0] += change == "measurements"
    table.open()
    play(batch, list(range(5 if change == "cohort" else 6)))
    assert (table.status["seal"] == vote[1]) == (change != "cohort")
    if change == "nothing":
        assert "VerdictVoted" in table.contract.voteVerdict(*vote).events
    else:
        with reverts("WrongHash"):
            table.contract.voteVerdict(*vote)


def test_only_a_committed_model_advances_the_memory(table):
    def remembered():
        return table.sealed_status["memoryHash"], table.sealed_status["previousModel"]

    table.play_to(OPENING)
    table.vote(4)
    assert remembered() == (NO_MEMORY, bytes(32))
    table.vote(3)
    assert remembered() == (MEMORY, FIRST_MODEL)

    for verdict, reason in [
        ({"weights": bytes(32), "flagged": [2]}, "too few clients have weight to hide one another"),
        ({"too_short": [0], "too_long": [1, 2]}, "too few clients passed their proofs"),
    ]:
        table.play_to(FILTERING)
        ending = table.weigh(memory=OTHER, **verdict)
        assert logged(ending, "RoundAborted", "reason") == [(reason,)]
        assert ("ClientFlagged" in ending.events) == ("flagged" in verdict)
        assert (table.round["weighed"], remembered()) == (False, (MEMORY, FIRST_MODEL))

    table.play_to(FILTERING)
    table.weigh(memory=OTHER)
    for edge in range(2):
        table.contract.reportStaleOpening(table.number, OTHER, table.by(edge))
    assert (table.contract.phase(), remembered()) == (ABORTED, (MEMORY, FIRST_MODEL))

    table.play_to(FILTERING)
    seal, _, inputs = table.basis()
    with reverts("WrongHash"):  # from an edge with an empty disk
        table.contract.voteVerdict(table.number, seal, NO_MEMORY, inputs, ballot(), table.by(0))
    table.weigh(memory=b"\x05" * 32)
    table.play_to(COMMITTED)
    assert remembered() == (b"\x05" * 32, NEXT_MODEL)


def test_only_e_plus_one_edges_between_the_same_two_rounds_reset_the_memory(table):
    reset = table.contract.voteReset
    table.play_to(COMMITTED)
    for error, arguments in [
        ("NotAnEdge", (1, MEMORY, table.by_owner)),
        ("WrongRound", (0, MEMORY, table.by(0))),
        ("WrongHash", (1, OTHER, table.by(0))),
    ]:
        with reverts(error):
            reset(*arguments)
    assert list(table.vote_reset(4).events.keys()) == ["MemoryResetVoted"]
    with reverts("AlreadyDone: 4"):
        table.vote_reset(4)

    for phase in (RECORDING, FILTERING):
        table.play_to(phase)
        with reverts("RoundInProgress"):
            table.vote_reset(0)
    table.abort()
    table.vote_reset(0)
    status = table.sealed_status
    assert (status["memoryHash"], status["resetVotes"]) == (MEMORY, 1)
    assert logged(table.vote_reset(1), "MemoryReset", "round") == [(2,)]
    status = table.sealed_status
    assert (status["memoryHash"], status["previousModel"]) == (NO_MEMORY, FIRST_MODEL)
    with reverts("WrongHash"):
        reset(2, MEMORY, table.by(2))
