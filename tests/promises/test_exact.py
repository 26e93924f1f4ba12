"""Promise 2, and promise 5 for clients: exact results whatever clients send."""

from dataclasses import replace

import numpy as np
import pytest

from fl_chain import LocalFederation
from fl_chain.protocol.encoding import DEFAULT_MAX_NORM, UNIT, encode
from fl_chain.protocol.messages import write_words
from fl_chain.sharing.field import CHUNK
from fl_chain.sharing.prg import digest
from fl_chain.sharing.proof import LONG
from tests.plain import P
from tests.promises.checks import assert_exact
from tests.promises.hostile import Cheat, LyingEdge, WrongSeeds, resign, turn, with_manifest


@pytest.mark.parametrize("case", range(24))
def test_random_federations_equal_plain_integer_arithmetic(rng, case):
    t = int(rng.choice([1, 1, 2, 3]))
    e = int(rng.integers(min(t, 2) + 1))
    edges = 2 * t + 1 + 2 * e + int(rng.integers(3 if t < 3 else 1))
    clients = int(rng.integers(3, 22 if t < 3 else 7))
    hostile = int(rng.integers(min((clients - 3) // 2, (clients - 1) // 3) + 1))
    dimension = int(np.exp(rng.uniform(0, np.log(2.5 * CHUNK))))
    rule = ["mean", "multi-krum", "spectral"][case // 8]
    sizes = rng.integers(1, 60_000, clients).tolist() if rule == "mean" else None

    # Norms span twelve orders of magnitude: within one round, or from one case to the next.
    exponents = rng.uniform(-6, 6, clients if case % 3 else 1) + np.zeros(clients)
    updates = rng.standard_normal((clients, dimension))
    updates *= (10**exponents / np.linalg.norm(updates, axis=1))[:, None]
    absent = sorted(rng.permutation(clients)[: rng.integers(hostile + 1)].tolist())
    sent = [None if client in absent else update for client, update in enumerate(updates)]

    with LocalFederation(
        clients,
        edges,
        rule,
        colluding_edges=t,
        faulty_edges=e,
        hostile_clients=hostile,
        sizes=sizes,
    ) as federation:
        for liar in rng.permutation(edges)[: rng.integers(e + 1)]:
            turn(federation.edges[liar], LyingEdge)
        result = federation.aggregate(sent)
        assert (result.absent, result.rejected) == (absent, [])
        assert_exact(federation, result, updates, rule, sizes)
    error = np.linalg.norm(result.update - result.weights @ updates)
    assert error <= 2e-5 * (result.weights @ 10**exponents)


@pytest.mark.parametrize(("rule", "t"), [("spectral", 1), ("multi-krum", 2)])
def test_100_clients_stay_inside_a_real_chains_limits(rng, rule, t):
    updates = rng.standard_normal((100, 8))
    with LocalFederation(100, 4 * t + 1, rule, colluding_edges=t) as federation:
        turn(federation.edges[0], LyingEdge)
        result = federation.aggregate(list(updates))
        assert_exact(federation, result, updates, rule)
        assert result.named == [0]
        assert len(result.log.args("DistancesReconstructed")) == 2
        assert max(len(sent.raw) for sent in federation.node.sent) <= 128 * 1024
        assert all(sent.succeeded and sent.gas <= 2**24 for sent in federation.node.sent)


@pytest.mark.parametrize(("edges", "t", "e"), [(11, 5, 0), (13, 3, 3), (64, 1, 1)])
def test_the_largest_edge_counts(rng, edges, t, e):
    updates = rng.standard_normal((3, 4))
    with LocalFederation(3, edges, colluding_edges=t, faulty_edges=e) as federation:
        assert_exact(federation, federation.aggregate(list(updates)), updates)


def test_a_coordinate_of_2_to_the_31_is_rejected_though_it_looks_central(federation, updates):
    for update in updates:
        update[0] = 0
    direction = encode(np.mean(updates, axis=0)).direction
    direction[0] = 2**31
    turn(federation.clients[3], Cheat, direction=direction)
    result = federation.aggregate(updates)

    disguise = result.log.measurements
    assert int(disguise.squared_norms[3]) == pytest.approx(UNIT**2, rel=1e-5)
    assert disguise.squared_distances.sum(axis=1).argmin() == 3
    assert result.reasons == {3: "wrap-around proof failed"}
    assert (result.rejected, result.named) == ([3], [])
    assert np.isnan(result.distances[3]).all()
    assert_exact(federation, result, updates)


@pytest.mark.parametrize(
    ("factor", "reason"), [(1.01, "direction too long"), (0.99, "direction too short")]
)
def test_a_direction_of_the_wrong_length_is_rejected(federation, updates, factor, reason):
    direction = (encode(updates[0]).direction * factor).astype(np.int64)
    turn(federation.clients[0], Cheat, direction=direction)
    result = federation.aggregate(updates)
    assert (result.rejected, result.reasons) == ([0], {0: reason})
    assert_exact(federation, result, updates)


def test_a_word_outside_the_field_keeps_its_client_out(federation, updates):
    def tamper(upload, seeds):
        words = np.frombuffer(upload.masked_vector, "<u8").copy()
        words[7] += P
        vector = write_words(words)
        upload = replace(upload, masked_vector=vector)
        return with_manifest(cheat, upload, vector_hash=digest("masked vector", vector))

    cheat = turn(federation.clients[2], Cheat, tamper=tamper)
    result = federation.aggregate(updates)
    assert (
        list(cheat.refusals.values()) == ["the masked vector holds a word that is not below p"] * 5
    )
    assert 2 in result.log.norms
    assert (result.absent, result.named) == ([2], [])
    assert_exact(federation, result, updates)


@pytest.mark.parametrize(("deceived", "absent"), [([0], []), ([1, 4], []), ([0, 2, 3], [5])])
def test_wrong_seeds_are_repaired_or_exclude_their_client_and_blame_no_edge(
    federation, updates, deceived, absent
):
    cheat = turn(federation.clients[5], WrongSeeds, deceived=deceived)
    result = federation.aggregate(updates)
    assert cheat.refusals == dict.fromkeys(deceived, "a seed does not match its commitment")
    assert (result.absent, result.rejected, result.named) == (absent, [], [])
    assert deceived[0] in result.log.posts
    assert_exact(federation, result, updates)


def test_seeds_are_repaired_past_a_lying_attester(federation, updates):
    turn(federation.clients[5], WrongSeeds, deceived=[3, 4])
    turn(federation.edges[0], LyingEdge)
    result = federation.aggregate(updates)
    assert (result.absent, result.named) == ([], [0])
    assert_exact(federation, result, updates)


def test_a_client_that_signs_two_manifests_counts_with_the_recorded_one(federation, updates):
    class Equivocator(Cheat):
        def _deliver(self, seating, upload):
            status = self.contract.status()
            self.targets = [0]
            super()._deliver(seating, upload)
            other = self.deal(status.invitation, upload.seat, -updates[1], status.now)
            federation.edges[3].state.inbox_of(other.round).accept(other)

    turn(federation.clients[1], Equivocator)
    result = federation.aggregate(updates)
    assert (result.absent, result.named, 3 in result.log.posts) == ([], [], True)
    assert_exact(federation, result, updates)


@pytest.mark.parametrize(
    ("resigned", "cause"),
    [(False, "not signed by the client in seat 7"), (True, "not sealed for this key")],
)
def test_another_clients_upload_cannot_be_resent(federation, updates, resigned, cause):
    def tamper(upload, seeds):
        stolen = federation.clients[0].upload
        return resign(cheat, stolen) if resigned else replace(stolen, seat=7)

    cheat = turn(federation.clients[7], Cheat, tamper=tamper)
    result = federation.aggregate(updates)
    assert [cause in refusal for refusal in cheat.refusals.values()] == [True] * 5
    assert (result.absent, 7 in result.log.norms) == ([7], resigned)
    assert_exact(federation, result, updates)


@pytest.mark.parametrize(
    ("disguise", "cause"),
    [
        (None, "round 1 is not the current round"),
        ("renumbered", "not signed by the client in seat 7"),
        ("resigned", "not sealed for this key"),
    ],
)
def test_an_earlier_rounds_upload_cannot_be_resent(federation, updates, disguise, cause):
    federation.aggregate(updates)
    old = federation.clients[7].upload

    def tamper(upload, seeds):
        if disguise != "resigned":
            return replace(old, round=2) if disguise else old
        status = federation.contract.status()
        fresh = {"model_hash": status.model_hash, "timestamp": status.now}
        return with_manifest(cheat, replace(old, round=2), **fresh)

    cheat = turn(federation.clients[7], Cheat, tamper=tamper)
    result = federation.aggregate(updates)
    assert [cause in refusal for refusal in cheat.refusals.values()] == [True] * 5
    assert result.absent == [7]
    assert_exact(federation, result, updates)


@pytest.mark.parametrize("rule", ["mean", "multi-krum", "spectral"])
@pytest.mark.parametrize("norm", [1, DEFAULT_MAX_NORM - 1], ids=["tiny", "huge"])
def test_extreme_declared_norms_neither_stop_the_round_nor_expose_anyone(updates, rule, norm):
    with LocalFederation(clients=8, rule=rule) as federation:
        for client in (0, 1):
            turn(federation.clients[client], Cheat, norm=norm)
        result = federation.aggregate(updates)
        assert_exact(federation, result, updates, rule, norms={0: norm, 1: norm})
    if rule == "spectral":  # tiny updates count as zero, and huge ones not at all
        assert result.flagged == ([] if norm == 1 else [0, 1])
        expected = np.sum(updates[2:], axis=0) / (8 if norm == 1 else 6)
        assert np.linalg.norm(result.update - expected) < 2
    if (rule, norm) == ("multi-krum", DEFAULT_MAX_NORM - 1):
        assert result.flagged == [0, 1]
        assert result.update == pytest.approx(np.mean(updates[2:], axis=0), abs=1e-3)


@pytest.mark.parametrize("norm", [0, DEFAULT_MAX_NORM, 2**200])
def test_a_norm_out_of_range_is_neither_recorded_nor_held(federation, updates, norm):
    cheat = turn(federation.clients[4], Cheat, norm=norm)
    result = federation.aggregate(updates)
    assert set(cheat.refusals.values()) == {"the declared norm is out of range"}
    assert [skip["reason"] for skip in result.log.args("ManifestSkipped")] == ["norm out of range"]
    assert result.absent == [4]


def test_a_long_vector_is_exact_and_cannot_wrap_around_between_its_lanes(rng):
    updates = rng.standard_normal((4, LONG + 2))
    updates[:, :4] = 0
    direction = encode(updates[3]).direction
    direction[:4] = [2**30, -(2**30)] * 2  # their squares sum to 2
    with LocalFederation(4) as federation:
        turn(federation.clients[3], Cheat, direction=direction)
        result = federation.aggregate(list(updates))
        assert result.reasons == {3: "wrap-around proof failed"}
        assert_exact(federation, result, updates)
