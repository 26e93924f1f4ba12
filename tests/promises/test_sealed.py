"""Sealed rounds decide as public ones do, and show clients and the chain none of it."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from fl_chain import LocalFederation, Phase, RoundFailed
from fl_chain.chain.contract import FederationContract
from fl_chain.errors import Refusal
from fl_chain.node.edge import Edge
from fl_chain.node.transport import GetShareOfSum
from fl_chain.protocol import shares
from fl_chain.protocol.ballot import judge_sealed
from fl_chain.protocol.encoding import DEFAULT_MAX_NORM, ONE, encode
from fl_chain.protocol.measurements import Measurements, unpack_words
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.messages import NORM_BYTES
from fl_chain.protocol.parameters import SEALED, VIEW
from fl_chain.protocol.rules import RULES
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.server_step import Course
from fl_chain.protocol.upload import HeldUpload, challenge, verify
from fl_chain.protocol.viewing import ViewingKey, pads
from fl_chain.sharing import proof
from fl_chain.sharing.field import embed
from tests import plain
from tests.plain import as_integers
from tests.promises.checks import assert_exact
from tests.promises.driving import restart, settle, step_to
from tests.promises.hostile import Cheat, LyingEdge, WrongSeeds, resign, turn
from tests.promises.test_private import SEAL, FreeSeeds, ShiftedStream, solve, vanishing
from tests.protocol.parties import Parties

REJECTIONS = {
    "wrap-around proof failed": lambda direction: [2**31, *direction[1:]],
    "direction too long": lambda direction: direction * 2,
    "direction too short": lambda direction: direction // 2,
}


def history(distances, terms, seed):
    """What four rounds decide, among outliers, cheats and absences. The second is aborted."""
    rng, rounds = np.random.default_rng(seed), []
    with LocalFederation(**terms, distances=distances) as federation:
        honest = type(federation.clients[0])
        federation.aggregate(list(rng.normal(1, 1, (terms["clients"], 20))))
        for number, fault in enumerate(rng.permutation(list(REJECTIONS)), 2):
            updates = list(rng.normal(1, 0.3, (terms["clients"], 20)) * 10 ** rng.uniform(-3, 3))
            cheat, outlier, *rest = rng.permutation(
                federation.invited(federation.contract.status())
            )
            updates[outlier] *= -20
            least = RULES[terms["rule"]].min_clients(federation.thresholds.hostile)
            for absent in rest[least - 2 :] if number == 3 else rest[: rng.integers(2)]:
                updates[absent] = None
            direction = REJECTIONS[fault](encode(updates[cheat]).direction)
            turn(federation.clients[cheat], Cheat, direction=direction)
            if number == 3:
                with pytest.raises(RoundFailed, match=f"passed their proofs.*{fault}") as failure:
                    federation.aggregate(updates)
                rounds.append(str(failure.value))
            else:
                result = federation.aggregate(updates)
                assert (result.rejected, result.reasons[cheat]) == ([cheat], fault)
                assert (outlier in result.flagged) == (terms["rule"] != "mean")
                log, kept = result.log, result.log.measurements.accepted()
                rounds += [result.model_hash, result.invited, result.absent, result.named]
                rounds += [log.flags, log.weights, log.filtering, result.integer_sum.tolist()]
                rounds += [log.measurements.keep(kept).pack(), [log.norms[s] for s in log.cohort]]
            turn(federation.clients[cheat], honest)
        standings = federation.contract.registry.standings()
        return rounds, [(standing.flagged, standing.rejected) for standing in standings]


@pytest.mark.parametrize("case", range(6))
def test_sealed_and_public_rounds_decide_the_same_bit_for_bit(rng, case):
    invited = int(rng.integers(10, 14))
    terms = {"rule": list(RULES)[case % 3], "invited": invited, "hostile_clients": 2}
    terms["clients"] = invited + 6 * (case % 2)
    terms["sizes"] = rng.integers(1, 900, terms["clients"]).tolist()
    terms |= {"edges": 7, "colluding_edges": 2, "faulty_edges": 1} if case in (3, 4) else {}
    seed = rng.integers(2**32)
    assert history("sealed", terms, seed) == history("public", terms, seed)


def test_rejections_in_a_later_chunk_of_a_long_post_are_the_right_clients(rng):
    updates = rng.standard_normal((80, 4))
    with LocalFederation(80, 5, "mean", colluding_edges=2, faulty_edges=0, distances="sealed") as f:
        for seat, spoil in zip((79, 78, 0), REJECTIONS.values(), strict=True):
            turn(f.clients[seat], Cheat, direction=spoil(encode(updates[seat]).direction))
        result = f.aggregate(list(updates))
        assert len(result.log.resolved) == 2
        assert result.reasons == dict(zip((79, 78, 0), REJECTIONS, strict=True))
        assert_exact(f, result, updates, "mean")


def test_too_few_weights_abort_the_round_with_nothing_opened(sealed, updates):
    def four(cohort):
        return replace(RULES["mean"].judge(cohort), weights=[1] * 4 + [0] * 4, flags={7: ONE})

    sealed.contract.private_judge = replace(RULES["spectral"], twin=four)
    with pytest.raises(RoundFailed, match="too few clients have weight to hide one another"):
        sealed.aggregate(updates)
    assert sealed.contract.round_log(1).flags == {7: 0}
    assert not any(edge.state.opening for edge in sealed.edges)


class VerdictLiar(LyingEdge):
    """Posts honestly, so that only its ballot, with these `changes`, can give it away."""

    _post = Edge._post

    def falsify(self, verdict):
        return replace(verdict.ballot, **self.changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"flagged": [5]},
        {"too_short": [5]},
        {"too_long": [5]},
        {"weights_hash": bytes(32)},
        {"next_memory": b"\x66" * 32},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_edge_that_votes_first_for_a_wrong_verdict_is_named(sealed, updates, changes):
    liar = turn(sealed.edges[3], VerdictLiar, changes=changes)
    sealed.begin(updates)
    step_to(sealed, Phase.FILTERING)
    assert liar.step()
    result = sealed.finish()
    assert (result.log.named, result.rejected) == ({3: "voted for a wrong verdict"}, [])
    assert_exact(sealed, result, updates)


def test_no_sum_is_opened_for_a_verdict_that_too_many_liars_fixed(sealed, updates):
    liars = [turn(e, VerdictLiar, changes={"weights_hash": b"\x66" * 32}) for e in sealed.edges[3:]]
    sealed.begin(updates)
    step_to(sealed, Phase.FILTERING)
    settle(liars)
    with pytest.raises(RoundFailed, match="stuck while opening"):
        sealed.finish()
    for k in range(3):
        with pytest.raises(Refusal, match="no open sum"):
            liars[0].transport.send(k, GetShareOfSum(1, b"\x66" * 32))


@pytest.mark.parametrize(("deceived", "absent"), [([0, 1], []), ([0, 2, 3], [5])])
def test_a_wrong_view_seed_is_repaired_or_excludes_its_client(sealed, updates, deceived, absent):
    cheat = turn(sealed.clients[5], WrongSeeds, deceived=deceived, wrong=[VIEW])
    result = sealed.aggregate(updates)
    assert cheat.refusals == dict.fromkeys(deceived, "a seed does not match its commitment")
    assert (result.absent, result.rejected, result.named) == (absent, [], [])
    assert 0 in result.log.posts
    assert_exact(sealed, result, updates)


def test_a_hidden_norm_out_of_range_or_an_open_one_keeps_its_client_out(sealed, updates):
    norms = (0, DEFAULT_MAX_NORM, 256**NORM_BYTES - 1)
    cheats = [turn(sealed.clients[seat], Cheat, norm=norm) for seat, norm in enumerate(norms)]
    result = sealed.aggregate(updates)
    for cheat in cheats:
        assert list(cheat.refusals.values()) == ["the declared norm is out of range"] * 5
    assert (result.absent, result.named) == ([0, 1, 2], [])
    assert_exact(sealed, result, updates)

    cheat = turn(cheats[0], Cheat, norm=None, tamper=lambda u, _: resign(cheat, u, norm=ONE))
    assert sealed.aggregate(updates).absent == [0, 1, 2]
    assert set(cheat.refusals.values()) == {"the upload shows its norm, though the round is sealed"}


def test_no_sealed_value_reaches_the_rpc_node_or_the_log(sealed, updates, caplog, monkeypatch):
    sent, request = [], sealed.node.request
    monkeypatch.setattr(sealed.node, "request", lambda *a: sent.append(repr(a)) or request(*a))
    caplog.set_level("DEBUG", "fl_chain")
    turn(sealed.clients[0], WrongSeeds, deceived=[1])
    turn(sealed.edges[0], LyingEdge)
    updates[4] *= -1
    log = sealed.aggregate(updates).log
    verdict, measured = log.verdict, log.measurements
    numbers = [*log.norms.values(), log.flags[4], log.weights.step, *measured.squared_norms]
    numbers += list(measured.squared_distances[np.triu_indices(8, 1)])
    secrets = [view.seed for view in verdict.key.clients.values()]
    secrets += [verdict.next_memory.salt, log.weights.hash(verdict.key.seal)]

    seen = "".join(sent) + caplog.text + repr(sealed.edges[1].sealed_judge.last)
    assert log.posts[1].hex() in seen
    assert caplog.text
    for number in map(int, numbers):
        assert f"{number:x}" not in seen
        assert str(number) not in seen
    for secret in secrets:
        assert secret.hex() not in seen
        assert repr(secret) not in seen


@pytest.mark.parametrize("restarted", [False, True])
def test_a_reorganisation_gets_fresh_pads_and_no_second_sum(sealed, updates, restarted):
    sealed.begin(updates)
    sealed.step()
    fork = sealed.node.request("evm_snapshot")
    sealed.finish()
    first = sealed.contract.round_log(1)

    assert sealed.node.request("evm_revert", fork)
    for k, edge in enumerate(sealed.edges):
        sealed.contract.attest(edge.identity, sealed.contract.status(), range(7))
        if restarted:
            restart(sealed, k)
    with pytest.raises(RoundFailed, match="a reorganisation changed the weights"):
        sealed.finish()
    second = sealed.contract.round_log(1)
    before, after = (
        unpack_words(log.measurements.keep(range(7)).pack()) for log in (first, second)
    )
    assert (
        (before == after).sum() == (after == 0).sum() == 2 * 7 + 1
    )  # the validity values, and the momentum
    for k in range(5):
        with pytest.raises(Refusal, match=r"one sum a round|no open sum"):
            sealed.edges[0].transport.send(k, GetShareOfSum(1, second.weights_hash))
    assert sealed.aggregate(updates).round == 2


def test_a_reorganisation_back_to_a_forgotten_opening_ends_that_round(sealed, updates):
    """Opening has no deadline, and its edges can no longer work out the verdict."""
    sealed.begin(updates)
    step_to(sealed, Phase.OPENING)
    fork = sealed.node.request("evm_snapshot")
    model = sealed.clients[0].fetch_model()
    sealed.finish()
    for _ in range(2):
        sealed.aggregate(updates)
    for edge in sealed.edges:
        edge.prune()
    assert sealed.node.request("evm_revert", fork)
    sealed.publish(model)
    with pytest.raises(RoundFailed, match="a reorganisation changed the weights"):
        sealed.finish()


class ForgingNode(FederationContract):
    """What an edge's RPC node could make of the chain. It keeps what the edge sends."""

    shift, cohort = 0, None

    def status(self, block=None):
        status = super().status(block)
        return replace(status, cohort=self.cohort or status.cohort)

    def log(self, status, *events):
        log = super().log(status, *events)
        for args in log.args("DistancesReconstructed"):
            first, rest = np.split(unpack_words(args["measurements"]), [1])
            args["measurements"] = plain.pack([(int(first[0]) + self.shift) % plain.P, *rest])
        return log

    def post(self, edge, status, shares):
        self.kept.append(shares)

    def vote_verdict(self, edge, status, memory_hash, inputs, ballot):
        self.kept.append(ballot)


def behind_a_forger(federation):
    forger, old = ForgingNode(federation.node, federation.contract.address), federation.edges[0]
    forger.kept = []
    return forger, lambda: Edge(old.identity, forger, old.transport, old.state.storage)


def test_an_rpc_node_cannot_search_for_a_sealed_value_by_forging_measurements(sealed, updates):
    """Each ballot would tell it on which side of a limit the value lies, once it is shifted."""
    sealed.begin(updates)
    step_to(sealed, Phase.FILTERING)
    forger, start = behind_a_forger(sealed)
    for forger.shift in (2**50, -(2**44), 0, 2**50):
        start().step()
    assert [ballot.too_long for ballot in forger.kept] == [[0], [0]]


def test_an_rpc_node_cannot_have_a_seals_pads_used_on_another_cohort(sealed, updates):
    sealed.begin(updates)
    step_to(sealed, Phase.RESOLVING)
    forger, start = behind_a_forger(sealed)
    for forger.cohort in (None, (0, 1, 2, 3, 4, 5, 7)):
        start().step()
    assert len(forger.kept) == 1


@dataclass(frozen=True)
class FreeView(FreeSeeds):
    """Seeds where the view seed's outputs, too, are whatever `shifts` make them."""

    def pad_stream(self, seal_hash):
        stream = super().pad_stream(seal_hash)
        return ShiftedStream(stream, self.shifts["pads"]) if "pads" in self.shifts else stream

    def zero_streams(self, seal_hash):
        streams = super().zero_streams(seal_hash)
        shifts = {c: self.shifts.get(("zero shares", c)) for c in streams}
        return streams | {
            c: ShiftedStream(streams[c], s) for c, s in shifts.items() if s is not None
        }

    def _norm_mask(self):
        return super()._norm_mask() ^ self.shifts.get("norm", 0)

    def at(self, edge):
        return FreeView(**vars(super().at(edge)))


def view_fits_other_distances(rng, t):
    """Runs the real steps on one set of updates, then on another with other norms, lengths,
    headings and distances, with only the outputs of honest clients' seeds changed. Clients 0 and 1
    are hostile.

    The two have one weighted sum, which the next model shows. Hashes and boxes are taken to hide.
    """
    weights, edges, unseen = np.array([3, 7, 2, 5, 4, 1]), range(2 * t + 3), tuple(range(t))
    parties, clients = Parties(6, len(edges), t, e=0, kind=SEALED), range(6)
    real, other = rng.integers(-1000, 1000, (2, 6, 20))
    other[:2] = real[:2]
    other[-1] = weights @ real - weights[:-1] @ other[:-1]
    assert (real @ real.T != other @ other.T)[2:].all()
    norms, other_norms = rng.integers(1, ONE, (2, 6)).tolist()
    seeds = [FreeView(s.context, s.by_coalition, unseen) for s in map(parties.draw, clients)]
    uploads = [parties.deal(c, real[c], seeds[c], norm=norms[c]) for c in clients]
    verified = [verify(parties.invitation, upload, 20) for upload in uploads]

    course = Course(rng.integers(-1000, 1000, 20), b"previous")

    def posts():
        cohorts = [[HeldUpload(verified[c], seeds[c].at(k)) for c in clients] for k in edges]
        return [unpack_words(shares.measure(k, cohorts[k], SEAL, course).pack()) for k in edges]

    def by_client(words):
        """Gives each entry to the later of its clients."""
        m = Measurements.unpack(plain.pack(words % plain.P))
        rows = [[*m.squared_distances[c, :c], m.squared_norms[c], *[0] * (5 - c)] for c in clients]
        return as_integers(np.column_stack([np.array(rows, np.uint64), m.validity, m.course[:-1]]))

    seen = posts()

    # Masks that give the other updates and norms the very same uploads.
    for c in clients[2:]:
        manifest = verified[c].manifest
        key = (seeds[c].context, manifest.vector_hash, manifest.commitments)
        bits = [as_integers(proof.prove(embed(x[c]), challenge(*key))) for x in (real, other)]
        seeds[c].shifts["vector mask"] = as_integers(real[c] - other[c])
        seeds[c].shifts["proof mask"] = bits[0] - bits[1]
        seeds[c].shifts["norm"] = norms[c] ^ other_norms[c]
        again = parties.deal(c, other[c], seeds[c], norm=other_norms[c])
        fixed = replace(verify(parties.invitation, again, 20).manifest, boxes=manifest.boxes)
        assert (fixed, again.norm) == (manifest, uploads[c].norm)

    # Pads that make up the difference in what the contract reconstructs.
    true = [
        as_integers(unpack_words(plain.measurements_of(x, course.direction).pack()))
        for x in (real, other)
    ]
    for c in clients[2:]:
        seeds[c].shifts["pads"] = by_client(true[0] - true[1])[c, [*range(6), -1]]

    # Zero shares that make it up at 2t edges. No freedom is left for the rest.
    now = posts()
    for coalition in (unseen, tuple(range(t, 2 * t))):
        outside = [k for k in range(2 * t) if k not in coalition]
        gaps = [as_integers(seen[k]) - as_integers(now[k]) for k in outside]
        factors = [
            [vanishing(coalition, k) * (k + 1) ** (n + 1) for n in range(t)] for k in outside
        ]
        solved = [by_client(row) for row in solve(factors, gaps)]
        for c in clients[2:]:
            seeds[c].shifts["zero shares", coalition] = np.array([rows[c] for rows in solved])
    return np.array_equal(posts(), seen)


@pytest.mark.parametrize("t", [1, 2])
def test_the_view_of_the_chain_and_f_clients_fits_other_distances_and_norms(rng, t):
    assert view_fits_other_distances(rng, t)


@pytest.mark.parametrize("missing", ["all", "the honest halves", "the lengths'", "the headings'"])
def test_without_the_pads_it_does_not(rng, monkeypatch, missing):
    def fewer(cohort, seal):
        if missing == "the lengths'":
            return replace(pads(cohort, seal), squared_norms=np.zeros(6, np.uint64))
        if missing == "the headings'":
            return replace(pads(cohort, seal), course=np.zeros(7, np.uint64))
        padded = 0 if missing == "all" else 2
        return pads([*cohort[:padded], *[Seeds(b"", {})] * (6 - padded)], seal)

    monkeypatch.setattr(shares, "pads", fewer)
    assert not view_fits_other_distances(rng, 1)


def test_every_view_seed_salts_the_commitments_and_hides_its_own_norm_and_pads(rng):
    """Equal updates under other view seeds must look different, or guesses could be tested."""
    parties, directions = Parties(5, kind=SEALED), plain.unit_directions(rng, 5)

    def public_parts(seeds):
        uploads = [parties.deal(c, directions[c], seeds[c]) for c in range(5)]
        verified = [verify(parties.invitation, upload, 12) for upload in uploads]
        key = ViewingKey.of(SEAL, list(map(HeldUpload, verified, seeds)), Memory())
        padded = plain.measurements_of(directions).plus(pads(seeds, SEAL))
        verdict = judge_sealed(RULES["mean"], parties.seating, key, padded)
        assert verdict.weighing.weights.integers == (4096,) * 5
        hidden_norms = np.array([v.manifest.hidden_norm.hex() for v in verified])
        return verdict.ballot, padded, hidden_norms

    seeds = list(map(parties.draw, range(5)))
    ballot, padded, norms = public_parts(seeds)
    assert public_parts(seeds)[0] == ballot
    for c, own in enumerate(np.eye(5, dtype=bool)):
        changed = replace(seeds[c], by_coalition=seeds[c].by_coalition | {VIEW: bytes(32)})
        other, repadded, other_norms = public_parts([*seeds[:c], changed, *seeds[c + 1 :]])
        assert other.weights_hash != ballot.weights_hash
        assert other.next_memory != ballot.next_memory
        assert np.array_equal(other_norms != norms, own)
        assert np.array_equal(repadded.squared_norms != padded.squared_norms, own)
        moved = repadded.squared_distances != padded.squared_distances
        assert np.array_equal(moved, np.not_equal.outer(own, own))
        # One word on two entries would show the difference of two distances.
        halves = as_integers(repadded.squared_distances[c]) - as_integers(
            padded.squared_distances[c]
        )
        assert len(set(halves % plain.P)) == 5
