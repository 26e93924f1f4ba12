from dataclasses import replace

import numpy as np
import pytest
from eth_account import Account
from eth_account.messages import encode_typed_data

from fl_chain.errors import Refusal
from fl_chain.protocol.encoding import DEFAULT_MAX_NORM
from fl_chain.protocol.identity import manifest_digest, signed_by
from fl_chain.protocol.upload import verify
from tests.plain import P


def test_a_signature_is_standard_eip_712(parties):
    upload = parties.deal()
    message = {
        "round": 3,
        "client": parties.clients[0].address,
        "norm": upload.norm,
        "manifestHash": upload.manifest_hash,
    }
    kinds = ["uint256", "address", "uint256", "bytes32"]
    types = {"Manifest": [{"name": n, "type": k} for n, k in zip(message, kinds, strict=True)]}
    domain = {"name": "fl-chain", "version": "1", "chainId": 7, "verifyingContract": b"\x0c" * 20}
    parity, s = divmod(int.from_bytes(upload.signature[32:], "big"), 2**255)
    signer = Account.recover_message(
        encode_typed_data(domain, types, message), vrs=(27 + parity, upload.signature[:32], s)
    )
    assert signer == Account.from_key(parties.clients[0].signing_secret).address


def test_a_signature_that_the_contract_would_skip_is_refused(parties):
    upload, account = parties.deal(), parties.clients[0].address
    signed = manifest_digest(parties.seating, 3, 0, upload.norm, upload.manifest_hash)
    assert signed_by(account, signed, upload.signature)
    for bad in (b"", bytes(64), b"\xff" * 64, upload.signature + b"\0"):
        assert not signed_by(account, signed, bad)


def flip(data, place=-1):
    changed = bytearray(data)
    changed[place] ^= 1
    return bytes(changed)


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("for round 2", lambda u: {"round": 2}),
        ("has no seat", lambda u: {"seat": 4}),
        ("has no seat", lambda u: {"seat": -1}),
        ("not signed by the client in seat 1", lambda u: {"seat": 1}),
        ("not signed", lambda u: {"norm": u.norm + 1}),
        ("not signed", lambda u: {"manifest": flip(u.manifest)}),
        ("has format 0", lambda u: {"manifest": flip(u.manifest, 0)}),
        ("manifest has", lambda u: {"manifest": u.manifest + b"\0"}),
        ("vector has 16 bytes", lambda u: {"masked_vector": u.masked_vector[8:]}),
        ("proof has 0 bytes", lambda u: {"masked_proof": b""}),
        ("vector does not match", lambda u: {"masked_vector": flip(u.masked_vector, 0)}),
        ("proof does not match", lambda u: {"masked_proof": flip(u.masked_proof, 0)}),
        ("not below p", lambda u: {"masked_vector": np.full(3, P, "<u8").tobytes()}),
    ],
)
def test_a_changed_upload_is_refused_with_the_cause(parties, cause, change):
    upload = parties.deal()
    verify(parties.invitation, upload, 3)
    with pytest.raises(Refusal, match=cause):
        verify(parties.invitation, replace(upload, **change(upload)), 3)


@pytest.mark.parametrize(
    ("cause", "signed"),
    [
        ("norm is out of range", {"norm": 0}),
        ("norm is out of range", {"norm": DEFAULT_MAX_NORM}),
        ("time stamp", {"timestamp": 999}),
        ("time stamp", {"timestamp": 10**9}),
    ],
)
def test_a_signed_upload_outside_the_terms_is_refused(parties, cause, signed):
    with pytest.raises(Refusal, match=cause):
        verify(parties.invitation, parties.deal(**signed), 3)


@pytest.mark.parametrize("other", [{"chain_id": 8}, {"contract": b"\x0d" * 20}])
def test_an_upload_is_good_for_one_chain_and_contract(parties, other):
    elsewhere = replace(parties.invitation, seating=replace(parties.seating, **other))
    with pytest.raises(Refusal, match="not signed"):
        verify(elsewhere, parties.deal(), 3)


def test_an_edge_can_open_its_own_seeds_and_no_others(parties):
    seeds = parties.draw(0)
    verified = verify(parties.invitation, parties.deal(seeds=seeds), 3)
    coalitions, boxes = parties.seating.coalitions_without(2), verified.manifest.boxes
    opened = verified.unseal(boxes[2], parties.keys[2], coalitions).by_coalition
    assert opened == {c: seed for c, seed in seeds.by_coalition.items() if c != (2,)}
    for box in (boxes[1], boxes[2][:10], bytes(len(boxes[2]))):
        with pytest.raises(Refusal, match="not sealed for this key"):
            verified.unseal(box, parties.keys[2], coalitions)


def test_secrets_stay_out_of_reprs(parties):
    seeds, identity = parties.draw(0), parties.clients[0]
    assert repr(identity) == "Identity()"
    assert repr(parties.keys[0]) == "SealingKey()"
    assert repr(seeds) == f"Seeds(context={seeds.context!r})"


def test_an_upload_takes_at_most_8_and_a_half_bytes_a_parameter_at_100k(parties):
    assert 8 < parties.deal(direction=np.ones(100_000, np.int64)).size / 100_000 <= 8.5
