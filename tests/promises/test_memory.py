"""A sealed rule's memory: only commits advance it, and only a real loss resets it."""

from dataclasses import replace

import pytest

from fl_chain import LocalFederation, Phase, RoundFailed
from fl_chain.errors import Refusal
from fl_chain.node.consent import AnyTerms
from fl_chain.node.edge import Edge
from fl_chain.node.edge_state import KEPT_MODELS
from fl_chain.node.handler import RequestHandler
from fl_chain.node.transport import GetMemory, MemoryTransport
from fl_chain.protocol.boxes import SealingKey
from fl_chain.protocol.encoding import ONE
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.memory import NO_MEMORY
from fl_chain.protocol.rules import RULES
from fl_chain.protocol.verdict import Notes, Verdict
from tests.promises.driving import restart, settle, step_to
from tests.promises.hostile import DeadEdge, LyingEdge, turn


def counting(cohort):
    """Remembers how often it has judged each client, and steps by the most."""
    counts = [count + 1 for count in cohort.notes.clients]
    return Verdict([1] * len(counts), ONE * max(counts), {}, Notes(0, counts))


@pytest.fixture(autouse=True)
def _rule(monkeypatch):
    monkeypatch.setitem(RULES, "mean", replace(RULES["mean"], twin=counting))


@pytest.fixture
def federation(updates):
    """After its first round."""
    with LocalFederation(clients=8, rule="mean", distances="sealed") as federation:
        assert step_of(federation.aggregate(updates)) == 1
        yield federation


def step_of(result):
    assert result.named == []
    return result.log.weights.step / ONE


def sealed_status(federation):
    return federation.contract.sealed_status(federation.contract.status())


class Resetter(Edge):
    """Says that it lacks the memory, and votes to reset it."""

    def _recover_memory(self, status):
        sealed = self.contract.sealed_status(status)
        if status.phase.running or self.state.index in sealed.reset_votes:
            return False
        self.contract.vote_reset(self.identity, status.round, sealed.memory_hash)
        return True

    class Handler(RequestHandler):
        def handle(self, caller, request):
            return b"" if isinstance(request, GetMemory) else super().handle(caller, request)


def test_it_goes_by_id_and_only_a_committed_model_advances_it(rng):
    updates, counts = list(rng.normal(1, 1, (9, 5))), {}
    with LocalFederation(9, rule="mean", invited=5, distances="sealed") as federation:
        for number in range(4):
            if number == 2:  # One edge judges, and stores the next memory, but no verdict is fixed.
                before = sealed_status(federation)
                federation.begin(updates)
                step_to(federation, Phase.FILTERING)
                for edge in federation.edges[1:]:
                    turn(edge, DeadEdge)
                with pytest.raises(RoundFailed, match="before the deadline"):
                    federation.finish()
                assert sealed_status(federation) == replace(before, judged=(0,))
                for edge in federation.edges:
                    turn(edge, Edge)
            result = federation.aggregate(updates)
            counts |= {id_: counts.get(id_, 0) + 1 for id_ in result.invited}
            assert result.log.verdict.next_memory.by_client == counts
            assert (
                result.log.verdict.next_memory.commitment == sealed_status(federation).memory_hash
            )
    assert len(counts) > 5


def test_it_outlasts_the_pruning_of_many_aborted_rounds(federation, updates):
    for _ in range(KEPT_MODELS + 4):
        with pytest.raises(RoundFailed, match="too few clients"):
            federation.aggregate([updates[0], *[None] * 7])
    assert step_of(federation.aggregate(updates)) == 2


def test_two_empty_disks_abstain_and_then_get_it_past_a_liar(federation, updates):
    """Edges 1 and 2 are the second round's first voters, and two equal votes fix a verdict."""
    federation.begin(updates)
    step_to(federation, Phase.FILTERING)
    empty = [restart(federation, k, "memories") for k in (1, 2)]
    turn(federation.edges[0], LyingEdge)
    for k in (3, 4):
        turn(federation.edges[k], DeadEdge)
    settle(empty)
    assert sealed_status(federation).judged == ()

    turn(federation.edges[4], Edge)
    settle(empty)
    assert sealed_status(federation).judged == (1, 2)
    turn(federation.edges[3], Edge)
    assert step_of(federation.finish()) == 2


@pytest.mark.parametrize("holder", [Edge, DeadEdge])
def test_it_is_not_reset_while_an_honest_edge_may_hold_it(federation, updates, holder):
    """t + 1 honest edges stored it. The two others lack it, and the faulty one says that too."""
    before = sealed_status(federation).memory_hash
    turn(federation.edges[0], Resetter)
    empty = [restart(federation, k, "memories") for k in (1, 2)]
    for k in (3, 4):
        turn(federation.edges[k], holder)
    settle(federation.edges)
    now, status = sealed_status(federation), federation.contract.status()
    assert (now.memory_hash, now.reset_votes) == (before, (0,))
    assert [edge.is_ready_for_a_round(status) for edge in empty] == [holder is Edge] * 2
    for k in (3, 4):
        turn(federation.edges[k], Edge)
    assert step_of(federation.aggregate(updates)) == 2


def test_one_holder_is_enough_and_with_none_it_is_reset(federation, updates):
    settle([restart(federation, k, "memories") for k in range(4)])
    assert step_of(federation.aggregate(updates)) == 2

    for k in range(5):
        restart(federation, k, "memories")
    turn(federation.edges[4], DeadEdge)
    settle(federation.edges)
    assert sealed_status(federation).memory_hash == NO_MEMORY
    assert [step_of(federation.aggregate(updates)) for _ in range(2)] == [1, 2]


def test_it_goes_only_to_edges_that_the_operator_agreed_to(federation):
    """The owner can seat an edge of its own, and open a round, alone."""
    agreed = federation.contract.status().seating.edges

    class OwnFile(AnyTerms):
        def approve(self, status):
            if status.seating.edges != agreed:
                raise Refusal("its edges are not the file's")
            return ()

    edge, spy = restart(federation, 0, consent=OwnFile()), Identity()
    request = GetMemory(sealed_status(federation).memory_hash, SealingKey().public)
    assert federation.edges[1].transport.send(0, request)
    with pytest.raises(Refusal, match="only edges may send"):
        federation.clients[0].transport.send(0, request)

    roster = federation.contract.registry
    roster.amend(federation.owner, replace(roster.membership(), edges=[*agreed[:4], spy.edge_keys]))
    federation.contract.open_round(federation.owner)
    edge.step()
    with pytest.raises(Refusal, match="not the file's"):
        MemoryTransport(spy.address, lambda _: edge.handler).send(0, request)
