"""Under momentum, whatever befalls the edges, they all step from the same previous model."""

from dataclasses import replace

import numpy as np
import pytest

from fl_chain import LocalFederation, Phase, RoundFailed
from fl_chain.chain.abi import SHIPPED
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.roster import RosterContract
from fl_chain.errors import Refusal
from fl_chain.node.consent import AnyTerms
from fl_chain.node.edge_state import KEPT_MODELS
from fl_chain.protocol.model import Model
from fl_chain.protocol.server_step import ServerStep, Trajectory
from fl_chain.simulation.federation import Restored
from tests.promises.driving import restart, settle, step_to
from tests.promises.hostile import DeadEdge, LyingEdge, turn

STEP = ServerStep(momentum=0.5, rate=1.5)
FIRST = Model.of({"sum": np.zeros(50, np.float32)})


class Played:
    """A federation, and beside it the trajectory that its aggregates should give."""

    def __init__(self, federation, updates):
        self.federation, self.updates, self.expected = federation, updates, Trajectory(FIRST, STEP)

    def round(self):
        self.federation.begin(self.updates)
        self.finish()

    def finish(self):
        result = self.federation.finish()
        self.expected = self.expected.after(result.update)
        assert result.model_hash == self.expected.model.hash.hex()
        assert result.update == pytest.approx(result.weights @ self.updates, abs=1e-4)

    def abort(self):
        with pytest.raises(RoundFailed, match="too few clients"):
            self.federation.aggregate([self.updates[0], *[None] * 7])

    def restart(self, k, *lost, step=STEP):
        return restart(self.federation, k, *lost, consent=AnyTerms(step))


@pytest.fixture(params=["public", "sealed"])
def played(request, updates):
    """After two rounds, so that the next has momentum."""
    with LocalFederation(8, distances=request.param, server_step=STEP) as federation:
        played = Played(federation, updates)
        played.round()
        played.round()
        yield played


def test_a_local_federation_has_no_momentum_unless_asked(federation, updates):
    model = FIRST
    for _ in range(4):
        result = federation.aggregate(updates)
        previous, model = model, model.moved_by(result.update)
        assert result.model_hash == model.hash.hex()
        state = federation.edges[0].state
        assert state.previous_model(state.refresh()).hash == previous.hash


def test_a_first_model_has_no_previous_one(federation):
    federation.publish(FIRST)
    state = federation.edges[0].state
    assert state.previous_model(state.refresh()) is None


@pytest.mark.parametrize("phase", [Phase.COMMITTED, Phase.OPENING])
def test_edges_without_models_get_both_from_one_honest_peer_past_a_liar(played, phase):
    federation = played.federation
    if phase == Phase.OPENING:
        federation.begin(played.updates)
        step_to(federation, phase)
    turn(federation.edges[0], LyingEdge)
    empty = [played.restart(k, "models") for k in (1, 2, 3)]
    if phase == Phase.COMMITTED:
        settle(empty)
        assert all(edge.is_ready_for_a_round(edge.state.status) for edge in empty)
        federation.begin(played.updates)
    played.finish()


def test_it_outlasts_aborted_rounds_and_models_that_were_never_committed(played):
    played.abort()
    for edge in played.federation.edges:
        for number in range(KEPT_MODELS + 1):
            edge.state.store_model(Model.of({"sum": np.full(50, number + 1, np.float32)}))
    played.abort()
    played.abort()
    turn(played.federation.edges[0], DeadEdge)
    played.round()
    played.round()


def test_a_commit_that_is_reorganised_away_is_not_the_previous_model(played):
    federation, before = played.federation, played.expected
    federation.begin(played.updates)
    step_to(federation, Phase.OPENING)
    fork = federation.node.request("evm_snapshot")
    played.finish()
    assert federation.node.request("evm_revert", fork)
    played.expected = before
    for k in range(4):  # the last edge lives through it
        played.restart(k)
    for edge in federation.edges:
        assert edge.state.previous_model(edge.state.refresh()).hash == before.previous.hash
    played.finish()
    played.round()


def test_a_status_from_another_branch_gives_no_previous_model(played):
    federation = played.federation
    fork = federation.node.request("evm_snapshot")
    played.round()
    stale = federation.contract.status()
    assert federation.node.request("evm_revert", fork)
    with pytest.raises(Refusal, match="the chain changed"):
        federation.contract.previous_model_hash(stale)


def test_if_all_have_lost_it_rounds_abort_until_the_last_step_is_forgotten(played):
    federation, now = played.federation, played.expected
    for k in range(5):
        played.restart(k, "models").state.store_model(now.model)
    assert not federation.edges[0].is_ready_for_a_round(federation.contract.status())
    with pytest.raises(RoundFailed, match="lacks the previous model"):
        federation.aggregate(played.updates)
    step = replace(STEP, forget_step=now.commits)
    for k in range(5):
        played.restart(k, step=step)
    played.expected = Trajectory(now.model, step, now.commits)
    played.round()
    played.round()


def test_new_contracts_carry_on_the_last_step_under_the_old(played):
    played.abort()
    old = played.federation
    roster = RosterContract.deploy(
        old.node, old.owner, old.contract.registry.membership(), "Spectral"
    )
    roster.succeed(old.owner, old.contract.address)
    old.contract.registry.retire(old.owner, roster.address)
    contract = FederationContract.deploy_on(roster, old.owner, SHIPPED, None)
    restored = Restored(contract.address, old.parties)
    with LocalFederation(8, rpc=old.node.url, restored=restored, server_step=STEP) as new:
        new.publish(played.expected.model)
        new.edges[3].state.store_model(played.expected.previous)
        settle(new.edges)
        played.federation = new
        played.round()
        played.round()
