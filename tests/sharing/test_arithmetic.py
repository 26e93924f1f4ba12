"""The kernels against plain integers."""

import os
from itertools import combinations

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fl_chain.sharing import field, proof, shamir
from fl_chain.sharing.field import CHUNK
from fl_chain.sharing.gram import Gram
from fl_chain.sharing.prg import Stream, digest
from tests.plain import P, as_integers

EXTREMES = [0, 1, 2**20, 2**30, 2**31 - 1, 2**31, 2**60, P - 2, P - 1]


def elements(rng, *shape):
    return rng.integers(P, size=shape, dtype=np.uint64)


def test_multiply_add_is_exact_and_ignores_the_top_three_bits(rng):
    words = np.array(
        [*EXTREMES, P, 2**64 - 1, *rng.integers(2**64, size=50, dtype=np.uint64)], "u8"
    )
    for factor in [*EXTREMES, -1, -(2**90), int(rng.integers(P))]:
        for start in (0, P - 1, int(rng.integers(P))):
            total = np.full(words.size, start, np.uint64)
            field.multiply_add(total, factor, words)
            assert total.tolist() == [(start + factor * (w & P)) % P for w in words.tolist()]


def test_multiply_add_refuses_vectors_of_different_lengths():
    with pytest.raises(ValueError, match="cannot add"):
        field.multiply_add(np.zeros(4, np.uint64), 1, np.zeros(3, np.uint64))


def test_embed_and_lift_are_inverse():
    integers = np.array([0, 1, -1, P // 2, -(P // 2)])
    assert field.embed(integers).tolist() == [i % P for i in integers.tolist()]
    assert field.lift(field.embed(integers)).tolist() == integers.tolist()


def test_a_stream_is_aes_ctr_however_it_is_read(rng):
    key, sizes = rng.bytes(32), [1, 0, 17, 40 * CHUNK + 3, 8]
    counter = Cipher(algorithms.AES(key), modes.CTR((2).to_bytes(16, "big"))).encryptor()
    stream = Stream(key)
    assert b"".join(stream.read(n).tobytes() for n in sizes) == counter.update(bytes(sum(sizes)))


def test_digests_differ_by_label_and_by_where_parts_are_cut():
    digests = [
        digest("a", b"xy"),
        digest("b", b"xy"),
        digest("a", b"x", b"y"),
        digest("a", b"xy", b""),
    ]
    assert len(set(digests)) == 4


@pytest.mark.parametrize("width", [1, 1023, 1025, CHUNK + 7])
@pytest.mark.parametrize("count", [1, 4, 9])
def test_gram_is_exact(rng, width, count):
    rows = elements(rng, count, width)
    gram = Gram(count)
    for span in field.chunks(width):
        gram.add(rows[:, span].copy())
    assert gram.matrix().tolist() == (as_integers(rows) @ as_integers(rows).T % P).tolist()


def test_gram_is_exact_when_every_limb_is_at_its_largest():
    values = [2**42 - 1, 2**42 - 2, P - 2**21, P - 1]
    gram = Gram(4)
    for _ in range(3):
        gram.add(np.repeat(np.array(values, np.uint64)[:, None], CHUNK, axis=1))
    assert gram.matrix().tolist() == [[3 * CHUNK * a * b % P for b in values] for a in values]


def streams(keys, edge=None):
    return {coalition: Stream(key) for coalition, key in keys.items() if edge not in coalition}


def deal(secret, edges, colluding):
    keys = {coalition: os.urandom(32) for coalition in shamir.coalitions(edges, colluding)}
    masked = shamir.mask(secret, streams(keys).values()).tobytes()
    shares = {edge: np.zeros_like(secret) for edge in range(edges)}
    for edge, words in shares.items():
        shamir.Share(masked, edge, streams(keys, edge)).add_next(words)
    return shares, keys


@pytest.mark.parametrize(("edges", "t"), [(3, 1), (5, 1), (7, 2), (7, 3)])
def test_any_t_plus_1_shares_give_the_secret_and_t_do_not(rng, edges, t):
    secret = elements(rng, 9)
    shares, _ = deal(secret, edges, t)
    for size in (t, t + 1):
        for holders in combinations(range(edges), size):
            equal = shamir.interpolate({k: shares[k] for k in holders}) == secret
            assert equal.all() if size > t else not equal.any()


@pytest.mark.parametrize(("edges", "t"), [(5, 1), (7, 2), (8, 3)])
def test_zero_shares_have_degree_exactly_2t(edges, t):
    _, keys = deal(np.zeros(1, np.uint64), edges, t)
    shares = {edge: shamir.zero_shares(6, edge, streams(keys, edge)) for edge in range(edges)}
    assert not shamir.interpolate({k: shares[k] for k in range(2 * t + 1)}).any()
    assert shamir.lies_on(shares, range(2 * t + 1), edges - 1)
    assert shamir.interpolate({k: shares[k] for k in range(2 * t)}).all()


def test_agreement_is_found_wherever_the_liars_stand_and_never_with_too_few(rng):
    secret = elements(rng, 5)
    honest, _ = deal(secret, 7, 2)
    forged, _ = deal(elements(rng, 5), 7, 2)
    for liars in combinations(range(7), 2):
        shares = honest | {k: forged[k] for k in liars}
        agreed = shamir.find_agreement(shares, 2, 2)
        assert set(agreed) == set(range(7)) - set(liars)
        del shares[agreed[0]]
        assert shamir.find_agreement(shares, 2, 2) is None


@pytest.mark.parametrize(("length", "lanes"), [(CHUNK + 5, 1), (proof.LONG + 5, 4)])
def test_projections_are_those_of_vectors_of_minus_one_zero_and_one(rng, length, lanes):
    key, secret = rng.bytes(32), elements(rng, length)
    choices = Stream(key).read(13 * -(-length // lanes)).reshape(-1, 13)
    subsets = np.unpackbits(choices, axis=1, bitorder="little").astype(np.int64)
    vectors = subsets[:, 1:101] - subsets[:, :1]
    assert [(vectors == v).mean() for v in (-1, 0, 1)] == pytest.approx([0.25, 0.5, 0.25], abs=0.02)

    projector = proof.Projector(Stream(key), length)
    projector.add(secret[:12])
    projector.add(secret[12:])
    expected = []
    for lane in (secret[k::lanes].astype(np.int64) for k in range(lanes)):
        high, low = (as_integers(half @ vectors[: lane.size]) for half in np.divmod(lane, 2**31))
        expected += ((high * 2**31 + low + 2**26) % P).tolist()
    assert projector.shifted().tolist() == expected


def validity(secret, key, change=lambda bits: None):
    bits = proof.prove(secret, Stream(key))
    change(bits)
    projector = proof.Projector(Stream(key), secret.size)
    projector.add(secret)
    return proof.validity(projector.shifted(), bits, Stream(digest("coefficients", key)))


@pytest.fixture(params=[0, proof.LONG, proof.LONG + 3], ids=["short", "long", "ragged"])
def zeros(request):
    """To put in front: with them, the vector is proved in lanes."""
    return [0] * request.param


@pytest.mark.parametrize("vector", [[2**23], [-(2**23)], [2**16] * 2**14, [-1, 0, 1]])
def test_a_vector_within_the_bound_has_a_proof(rng, zeros, vector):
    assert not validity(field.embed(np.array(zeros + vector)), rng.bytes(32)).any()


@pytest.mark.parametrize(
    "vector",
    [[2**31], [P // 2 + 1] * 4, [2**31, P - 2**31], [2**24] * 2**13, [2**30, P - 2**30] * 2],
    ids=["squares to 2", "halves", "cancelling", "many small", "cancelling across lanes"],
)
def test_a_vector_whose_norm_wraps_around_has_none(rng, zeros, vector):
    assert validity(np.array(zeros + vector, np.uint64), rng.bytes(32)).all()


def test_non_bits_that_spell_the_right_projection_are_caught(rng):
    def borrow(bits):
        bits[0], bits[1] = int(bits[0]) + 2, (int(bits[1]) - 1) % P

    assert validity(np.array([5, 7], np.uint64), rng.bytes(32), borrow).all()
