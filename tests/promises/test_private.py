"""Promise 1: what t edges, hostile clients and the chain can learn."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from fl_chain import LocalFederation, Phase, RoundFailed
from fl_chain.errors import Refusal
from fl_chain.node.edge import Edge
from fl_chain.node.transport import GetModel, GetSeeds, GetShareOfSum, GetUpload, MemoryTransport
from fl_chain.protocol import shares
from fl_chain.protocol.boxes import SealingKey
from fl_chain.protocol.encoding import encode
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.measurements import Measurements, pack_words, unpack_words
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.server_step import Course
from fl_chain.protocol.upload import HeldUpload, challenge, verify
from fl_chain.sharing import proof
from fl_chain.sharing.field import embed, lift
from fl_chain.sharing.shamir import interpolate
from tests import plain
from tests.plain import P, as_integers
from tests.promises.hostile import LyingEdge, WrongSeeds, turn
from tests.protocol.parties import Parties

SEAL = b"\x05" * 32


class ShiftedStream:
    def __init__(self, stream, shifts):
        self.stream, self.shifts = stream, np.ravel(shifts)

    def fill(self, row, count):
        row[: 8 * count] = self.words(count).tobytes()

    def words(self, count):
        shifts, self.shifts = self.shifts[:count], self.shifts[count:]
        return np.array(((as_integers(self.stream.words(count)) & P) + shifts) % P, np.uint64)


@dataclass(frozen=True)
class FreeSeeds(Seeds):
    """Seeds where the outputs of one, `unseen`, are whatever `shifts` make them."""

    unseen: tuple = ()
    shifts: dict = field(default_factory=dict)

    def _streams(self, label, *extra):
        streams = super()._streams(label, *extra)
        if label in self.shifts and self.unseen in streams:
            streams[self.unseen] = ShiftedStream(streams[self.unseen], self.shifts[label])
        return streams

    def at(self, edge):
        held = {c: seed for c, seed in self.by_coalition.items() if edge not in c}
        return FreeSeeds(self.context, held, self.unseen, self.shifts)


def two_worlds(rng, weights):
    """Different updates with the same norms, distances and weighted sum, and the same client 0:
    on the first 12 coordinates the sum and client 0 vanish, and there the rest are rotated."""
    real = rng.integers(-1000, 1000, (len(weights), 20))
    real[0, :12] = 0
    real[-1, :12] = -(weights[:-1] @ real[:-1, :12])
    other = real.copy()
    other[:, :12] = real[:, rng.permutation(12)] * rng.choice([-1, 1], 12)
    assert (real @ real.T == other @ other.T).all()
    assert (weights @ real == weights @ other).all()
    assert (real != other).any(axis=1)[1:].all()
    return real, other


def view_fits_another_world(rng, edges, coalition):
    """Runs the real steps on one set of updates, then on another with only the outputs of honest
    clients' unseen seeds changed. Client 0 is hostile, so none of its seeds is unseen."""
    t, weights = len(coalition), np.array([3, 7, 2, 5, 1])
    parties = Parties(len(weights), edges, t, e=0)
    clients = range(len(weights))
    real, other = two_worlds(rng, weights)
    seeds = [FreeSeeds(s.context, s.by_coalition, coalition) for s in map(parties.draw, clients)]
    uploads = [parties.deal(c, real[c], seeds[c]) for c in clients]
    verified = [verify(parties.invitation, upload, 20) for upload in uploads]

    # The headings are made known too, so the two worlds must agree on them.
    course = Course(last_step_across(real - other), b"previous", 2**13)

    def published():
        cohorts = [[HeldUpload(verified[c], seeds[c].at(k)) for c in clients] for k in range(edges)]
        posts = [shares.measure(k, cohort, SEAL, course).pack() for k, cohort in enumerate(cohorts)]
        sums = [
            shares.share_of_sum(k, cohort, weights.tolist()) for k, cohort in enumerate(cohorts)
        ]
        return posts, [share.tolist() for share in sums]

    seen_posts, seen_sums = published()

    # Masks that give the other updates, and their own honest proofs, the very same uploads.
    for c in clients[1:]:
        manifest = verified[c].manifest
        key = (seeds[c].context, manifest.vector_hash, manifest.commitments)
        bits = [as_integers(proof.prove(embed(x[c]), challenge(*key))) for x in (real, other)]
        seeds[c].shifts["vector mask"] = as_integers(real[c] - other[c])
        seeds[c].shifts["proof mask"] = bits[0] - bits[1]
        again = parties.deal(c, other[c], seeds[c])
        assert again.masked_vector == uploads[c].masked_vector
        assert again.masked_proof == uploads[c].masked_proof

    # Zero shares that make up the difference at t other edges. No freedom is left for the rest.
    outside = [k for k in range(edges) if k not in coalition][:t]
    posts, _ = published()
    gaps = [
        as_integers(unpack_words(seen_posts[k])) - as_integers(unpack_words(posts[k]))
        for k in outside
    ]
    factors = [
        [vanishing(coalition, k) * (k + 1) ** (power + 1) for power in range(t)] for k in outside
    ]
    solved = [Measurements.unpack(plain.pack(row)) for row in solve(factors, gaps)]
    for c in clients[1:]:
        rows = [
            [
                *m.squared_distances[c, :c],
                m.squared_norms[c],
                *[0] * (4 - c),
                *m.validity[c],
                m.course[c],
            ]
            for m in solved
        ]
        seeds[c].shifts["zero shares"] = as_integers(np.array(rows, np.uint64))
    return published() == (seen_posts, seen_sums)


def last_step_across(differences):
    """A vector whose inner product with each difference is 0 modulo p."""
    order = np.argsort(~differences.any(axis=0), kind="stable")  # the columns that differ first
    rows = as_integers(differences[1:-1, order])  # the first is zero, and the last follows
    count, free = len(rows), np.arange(1, rows.shape[1] - len(rows) + 1, dtype=object)
    fixed = solve(rows[:, :count], (-rows[:, count:] @ free)[:, None])
    return lift(np.array([*np.ravel(fixed), *free], np.uint64))[np.argsort(order)]


def vanishing(coalition, edge):
    value = 1
    for member in coalition:
        value = value * (member - edge) * pow(member + 1, -1, P) % P
    return value


def solve(matrix, targets):
    rows = [
        np.concatenate([np.array(r, object), t]) % P for r, t in zip(matrix, targets, strict=True)
    ]
    for i in range(len(rows)):
        rows[i] = rows[i] * pow(rows[i][i], -1, P) % P
        rows = [row if j == i else (row - row[i] * rows[i]) % P for j, row in enumerate(rows)]
    return [row[len(rows) :] for row in rows]


COALITIONS = [(5, (0,)), (5, (3,)), (7, (1, 4)), (7, (0, 2, 6))]


@pytest.mark.parametrize(("edges", "coalition"), COALITIONS)
def test_the_view_of_t_edges_and_the_chain_fits_other_updates(rng, edges, coalition):
    assert view_fits_another_world(rng, edges, coalition)


@pytest.mark.parametrize(("edges", "coalition"), COALITIONS)
def test_without_zero_shares_it_does_not(rng, monkeypatch, edges, coalition):
    monkeypatch.setattr(shares, "zero_shares", lambda count, *_: np.zeros(count, np.uint64))
    assert not view_fits_another_world(rng, edges, coalition)


def test_no_secret_reaches_the_chain_or_the_log(federation, updates, caplog):
    caplog.set_level("DEBUG", "fl_chain")
    turn(federation.clients[0], WrongSeeds, deceived=[1])
    turn(federation.edges[0], LyingEdge)
    federation.aggregate(updates)
    on_chain = b"".join(sent.raw for sent in federation.node.sent)
    secrets = [pack_words(embed(encode(update).direction))[:32] for update in updates]
    for party in federation.edges + federation.clients:
        secrets += [party.identity.signing_secret, party.identity.sealing_key.secret]
    for edge in federation.edges:
        secrets.append(edge.state.sealing_keys.of_round(1).secret)
        secrets += [
            s for held in edge.state.inbox.held.values() for s in held.seeds.by_coalition.values()
        ]
    assert federation.edges[0].identity.edge_keys.sealing_key in on_chain
    assert caplog.text
    for secret in secrets:
        assert secret not in on_chain
        assert secret.hex() not in caplog.text
        assert repr(secret) not in caplog.text


def test_equal_updates_are_masked_afresh(federation, updates):
    masked = set()
    for _ in range(2):
        federation.aggregate([updates[0]] * 8)
        masked |= {bytes(client.upload.masked_vector) for client in federation.clients}
    assert len(masked) == 16


def test_a_seed_goes_only_to_an_edge_outside_its_coalition_and_sealed(federation, updates):
    federation.begin(updates)
    spy, holder, reply_key = federation.edges[2], federation.edges[0], SealingKey()
    for coalitions in [((2,),), ((1,), (2,))]:
        with pytest.raises(Refusal, match="may not have the seed of a coalition that it is in"):
            spy.transport.send(0, GetSeeds(1, 0, coalitions, reply_key.public))
    for coalitions in [((0,),), ((1,), (1,)), ((),)]:
        with pytest.raises(Refusal, match="repeats a seed, or names one"):
            spy.transport.send(0, GetSeeds(1, 0, coalitions, reply_key.public))

    held = holder.state.inbox.held[0]
    box = spy.transport.send(0, GetSeeds(1, 0, ((1,),), reply_key.public))
    assert held.verified.unseal(box, reply_key, [(1,)]).by_coalition == {
        (1,): held.seeds.by_coalition[1,]
    }
    for edge in federation.edges:
        for other in (edge.identity.sealing_key, edge.state.sealing_keys.of_round(1)):
            with pytest.raises(Refusal, match="not sealed for this key"):
                held.verified.unseal(box, other, [(1,)])


def test_clients_and_strangers_get_nothing_that_is_for_edges(federation, updates):
    result = federation.aggregate(updates)
    stranger = MemoryTransport(Identity().address, lambda k: federation.edges[k].handler)
    private = [
        GetSeeds(1, 0, ((1,),), SealingKey().public),
        GetUpload(1, 0),
        GetShareOfSum(1, result.log.weights_hash),
    ]
    for request in private:
        with pytest.raises(Refusal, match="only edges may send"):
            federation.clients[0].transport.send(0, request)
    for request in [*private, GetModel(bytes.fromhex(result.model_hash))]:
        with pytest.raises(Refusal, match="not enrolled"):
            stranger.send(0, request)


def test_an_edge_gives_a_share_of_the_chains_sum_and_of_no_other(federation, updates):
    spy = federation.edges[4].transport
    federation.begin(updates)
    while federation.step() < Phase.FILTERING:
        with pytest.raises(Refusal, match="no open sum"):
            spy.send(0, GetShareOfSum(1, bytes(32)))
    result = federation.finish()
    with pytest.raises(Refusal, match="one sum a round"):
        spy.send(0, GetShareOfSum(1, b"\x66" * 32))
    request = GetShareOfSum(1, result.log.weights_hash)
    opened = interpolate({k: np.frombuffer(spy.send(k, request), "<u8") for k in (0, 1)})
    assert opened.tolist() == embed(result.integer_sum).tolist()


@pytest.mark.parametrize("restarted", [False, True])
def test_a_reorganisation_cannot_open_a_second_sum(federation, updates, restarted):
    contract, edges = federation.contract, federation.edges
    federation.begin(updates)
    federation.step()
    fork = federation.node.request("evm_snapshot")
    first = federation.finish()

    # On the new branch client 0 misses the cohort: two sums would differ by exactly its update.
    assert federation.node.request("evm_revert", fork)
    for edge in edges:
        contract.attest(edge.identity, contract.status(), range(1, 8))
    if restarted:
        for k, old in enumerate(edges):
            edges[k] = Edge(old.identity, contract, old.transport, old.state.storage)
    with pytest.raises(RoundFailed, match="a reorganisation changed the weights"):
        federation.finish()

    second = contract.round_log(1).weights_hash
    assert second != first.log.weights_hash
    for k in range(5):
        with pytest.raises(Refusal, match=r"one sum a round|no open sum"):
            edges[0].transport.send(k, GetShareOfSum(1, second))
    assert federation.aggregate(updates).round == 2


def test_one_dominant_update_is_never_the_sum(updates):
    updates[0] = updates[0] * 1e6
    with LocalFederation(clients=8, rule="mean") as federation:
        weights = federation.aggregate(updates).log.weights
    assert weights.capped
    assert plain.meets_floor(weights.integers, 2)
    assert weights.integers[0] <= sum(weights.integers) / 3
