"""Promises 3 to 5: rounds end, on one model, and only the guilty are named."""

from dataclasses import replace

import numpy as np
import pytest

from fl_chain import LocalFederation, Phase, RoundFailed
from fl_chain.chain import development
from fl_chain.errors import Refusal
from fl_chain.node.edge import Edge
from fl_chain.node.handler import RequestHandler
from fl_chain.node.transport import GetModel, Submit
from fl_chain.protocol.model import Model
from tests.promises.checks import assert_exact
from tests.promises.driving import step_to
from tests.promises.hostile import CensoringEdge, Cheat, DeadEdge, LyingEdge, turn, with_manifest


@pytest.fixture(params=["public", "sealed"])
def distances(request):
    return request.param


@pytest.fixture
def federation(distances):
    with LocalFederation(clients=8, distances=distances) as federation:
        yield federation


@pytest.mark.parametrize("liar", range(5))
def test_a_lying_edge_is_named_and_changes_nothing(federation, updates, distances, liar):
    lies = ["posted wrong distance shares"] + ["voted for a wrong verdict"] * (
        distances == "sealed"
    )
    turn(federation.edges[liar], LyingEdge)
    for _ in range(2):
        result = federation.aggregate(updates)
        assert result.log.named in [{liar: lie} for lie in lies]
        assert (result.absent, result.rejected) == ([], [])
        assert_exact(federation, result, updates)


def test_spare_edges_stand_by_unless_one_is_needed(federation, updates):
    for spare in (4, 0):
        assert spare not in federation.aggregate(updates).log.posts
        assert sum(edge.state.opening is not None for edge in federation.edges) == 3
    turn(federation.edges[2], LyingEdge)
    assert len(federation.aggregate(updates).log.posts) == 5


def test_two_liars_are_both_named_when_e_is_2(updates, distances):
    with LocalFederation(clients=8, edges=9, colluding_edges=2, distances=distances) as federation:
        for liar in (0, 3):
            turn(federation.edges[liar], LyingEdge)
        result = federation.aggregate(updates)
        assert result.named == [0, 3]
        assert_exact(federation, result, updates)


@pytest.mark.parametrize("phase", [Phase.IDLE, *map(Phase, range(1, 6))], ids=lambda p: p.name)
def test_an_edge_may_die_in_any_phase_and_come_back(federation, updates, phase):
    if phase == Phase.IDLE:
        turn(federation.edges[0], DeadEdge)
    federation.begin(updates)
    while federation.contract.status().phase < phase:
        federation.step()
    turn(federation.edges[0], DeadEdge)
    result = federation.finish()
    assert (result.absent, result.named) == ([], [])
    assert_exact(federation, result, updates)

    turn(federation.edges[0], Edge)
    turn(federation.edges[1], DeadEdge)
    result = federation.aggregate(updates)
    assert sorted(result.log.posts) == [0, 2, 3, 4]
    assert_exact(federation, result, updates)


@pytest.mark.parametrize("censor", [0, 1, 2])
def test_a_censoring_edge_cannot_keep_a_client_out(federation, updates, censor):
    turn(federation.edges[censor], CensoringEdge, victim=1)
    result = federation.aggregate(updates)
    assert (result.absent, result.named) == ([], [])
    assert_exact(federation, result, updates)


def test_f_hostile_clients_and_a_dead_edge_cannot_stop_a_model(federation, updates):
    turn(federation.edges[2], DeadEdge)
    turn(federation.clients[0], Cheat, direction=[2**31] * 50)
    result = federation.aggregate([*updates[:7], None])
    assert (result.rejected, result.absent) == ([0], [7])
    assert_exact(federation, result, updates)


@pytest.mark.parametrize("present", [1, 4])
def test_too_few_clients_end_the_round_with_nothing_opened(federation, updates, present):
    with pytest.raises(RoundFailed, match=r"too few clients took part.*7: it had no update"):
        federation.aggregate(updates[:present] + [None] * (8 - present))
    assert not federation.contract.round_log(1).posts
    assert not any(edge.state.opening for edge in federation.edges)
    assert federation.aggregate(updates).round == 2


def test_rejections_below_the_minimum_open_nothing_and_still_name_a_liar(federation, updates):
    turn(federation.edges[4], LyingEdge)
    turn(federation.clients[0], Cheat, direction=[2**31] * 50)
    with pytest.raises(RoundFailed, match="too few clients passed their proofs"):
        federation.aggregate(updates[:5] + [None] * 3)
    assert not any(edge.state.opening for edge in federation.edges)
    assert list(federation.contract.round_log(1).named) == [4]


@pytest.mark.parametrize(
    ("kind", "phase", "cause"),
    [
        (DeadEdge, Phase.RESOLVING, "no weights were fixed before the deadline"),
        (LyingEdge, Phase.RESOLVING, "no weights were fixed before the deadline"),
        (DeadEdge, Phase.OPENING, "stuck while opening: more than faulty_edges=1"),
    ],
)
def test_more_than_e_faulty_edges_give_an_error_not_a_hang(federation, updates, kind, phase, cause):
    federation.begin(updates)
    step_to(federation, phase)
    for edge in (0, 1, 2):
        turn(federation.edges[edge], kind)
    if kind is LyingEdge:
        turn(federation.edges[2], Edge)
    with pytest.raises(RoundFailed, match=cause):
        federation.finish()


def test_a_late_upload_is_refused(federation, updates):
    federation.begin([*updates[:7], None])
    development.skip_time(
        federation.node, federation.contract.status().seating.deadlines.upload + 1
    )
    for edge in federation.edges:
        edge.step()
    federation.clients[7].fetch_model()
    with pytest.raises(Refusal, match=r"0 of 2 receipts.*deadline for uploads has passed"):
        federation.clients[7].submit(updates[7])
    assert federation.finish().absent == [7]


def test_a_client_resends_the_one_upload_that_it_signed(federation, updates):
    federation.begin(updates)
    client = federation.clients[0]
    first = client.upload
    assert client.submit(-updates[0]) is first
    with pytest.raises(Refusal, match="already sent another upload"):
        client.transport.send(0, Submit(replace(first, norm=1)))
    assert_exact(federation, federation.finish(), updates)


class SwappingEdge(Edge):
    class Handler(RequestHandler):
        def handle(self, caller, request):
            if isinstance(request, GetModel):
                return Model.of({"sum": np.ones(50, np.float32)}).data
            return super().handle(caller, request)


def test_a_client_takes_only_the_committed_model(federation, updates):
    committed = federation.aggregate(updates).model_hash
    for edge in federation.edges[:4]:
        turn(edge, SwappingEdge)
    assert federation.clients[0].fetch_model().hash.hex() == committed
    turn(federation.edges[4], SwappingEdge)
    with pytest.raises(Refusal, match=r"no edge gave the committed model.*it sent another model"):
        federation.clients[0].fetch_model()


def test_an_update_of_another_model_stays_out(federation, updates):
    federation.aggregate(updates)
    for client in federation.clients[1:]:
        client.fetch_model()
    cheat = turn(
        federation.clients[1],
        Cheat,
        tamper=lambda upload, _: with_manifest(cheat, upload, model_hash=b"\x66" * 32),
    )
    federation.submit(dict(enumerate(updates)))
    result = federation.finish()
    assert result.absent == [0, 1]
    assert "not of the committed model" in result.reasons[0]
    assert "trained on another model" in cheat.refusals[0]


def test_every_edge_ends_with_the_committed_bytes(federation, updates):
    result = federation.aggregate(updates)
    link = federation.clients[0].transport
    models = {link.send(edge, GetModel(bytes.fromhex(result.model_hash))) for edge in range(5)}
    assert models == {Model.of({"sum": result.update.astype(np.float32)}).data}


def test_edges_wait_for_confirmations(updates, distances):
    with LocalFederation(clients=8, confirmations=3, distances=distances) as federation:
        result = federation.aggregate(updates)
        assert_exact(federation, result, updates)
        blocks = {}
        for event in result.log.events:
            receipt = federation.web3.eth.get_transaction_receipt(event.transaction)
            blocks.setdefault(event.name, receipt.blockNumber)
    assert blocks["SharesPosted"] > blocks["RoundSealed"] + 3
    assert (
        blocks["ModelVoted"]
        > blocks["VerdictFixed" if distances == "sealed" else "WeightsFixed"] + 3
    )
