"""An upload's boxes open only under keys that their edges made for that round, and then erase."""

import numpy as np
import pytest

from fl_chain import LocalFederation, RoundFailed
from fl_chain.chain.announced_keys import signed_keys
from fl_chain.chain.node import to_hex
from fl_chain.errors import Refusal
from fl_chain.node.edge import Edge
from fl_chain.node.storage import Storage
from fl_chain.protocol.boxes import SealingKey
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.messages import Manifest
from fl_chain.protocol.upload import receive
from tests.promises.checks import assert_exact
from tests.promises.driving import restart, settle
from tests.promises.hostile import turn

# A point of order 8, and with it every secret key, gives a shared secret of zeros.
LOW_ORDER = bytes.fromhex("e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800")


class KeylessEdge(Edge):
    def announce_keys(self, status):
        return False


def announce(federation, k, first, keys):
    identity, seating = federation.edges[k].identity, federation.contract.status().seating
    words = signed_keys(identity, seating, first, keys)
    federation.contract.registry.announce(identity, first, words)


def boxes_of(federation, client):
    seating = federation.contract.status().seating
    return Manifest.decode(federation.clients[client].upload.manifest, seating).boxes


@pytest.mark.parametrize(
    ("first", "key"),
    [(1, bytes(32)), (1, LOW_ORDER), (2, SealingKey().public)],
    ids=["zeros", "low order", "missing"],
)
def test_an_edge_without_a_valid_key_gets_an_empty_box_and_still_posts(sealed, updates, first, key):
    turn(sealed.edges[1], KeylessEdge)
    announce(sealed, 1, first, [key])
    result = sealed.aggregate(updates)
    for client in range(8):
        assert [any(box) for box in boxes_of(sealed, client)] == [True, False, True, True, True]
    assert (result.absent, result.named, 1 in result.log.posts) == ([], [], True)
    assert_exact(sealed, result, updates)


def test_a_client_signs_nothing_while_more_than_e_keys_are_missing(sealed, updates):
    for k in (0, 1):
        announce(sealed, k, 2, [])
    sealed.begin(updates)
    assert not any(client.upload for client in sealed.clients)
    with pytest.raises(Refusal, match="2 edges have no sealing key for round 1"):
        sealed.clients[0].submit(updates[0])
    settle(sealed.edges)
    for client, update in zip(sealed.clients, updates, strict=True):
        client.submit(update)
    assert sealed.finish().absent == []


@pytest.mark.parametrize("forgery", ["unsigned", "signed by another", "another round's"])
def test_an_rpc_node_cannot_put_its_own_keys_in_the_edges_place(sealed, updates, forgery):
    """It can show any event. With one edge to pass it the upload, it would read the update."""
    roster, seating = sealed.contract.registry, sealed.contract.status().seating
    for edge in sealed.edges:
        keys = [SealingKey().public] * 3
        words = {
            "unsigned": keys,
            "signed by another": signed_keys(Identity(), seating, 1, keys),
            "another round's": signed_keys(edge.identity, seating, 0, keys),
        }
        call = roster.artifact.encode_call("announce", 1, words[forgery])
        sender = to_hex(edge.identity.address)
        sealed.node.request("anvil_impersonateAccount", sender)
        forged = {"from": sender, "to": to_hex(roster.address), "data": to_hex(call)}
        sealed.node.wait_for(sealed.node.request("eth_sendTransaction", forged))
    sealed.begin(updates)
    assert not any(client.upload for client in sealed.clients)
    with pytest.raises(RoundFailed, match="5 edges have no sealing key"):
        sealed.finish()


def test_an_edge_that_loses_its_key_in_a_round_announces_another_and_recovers(sealed, updates):
    sealed.begin([*updates[:7], None])
    lost = sealed.edges[1].state.sealing_keys.of_round(1)
    edge = restart(sealed, 1, "sealing_keys")
    settle(sealed.edges)
    status, fresh = sealed.contract.status(), edge.state.sealing_keys.of_round(1)
    assert (fresh != lost, edge.state.inbox.held) == (True, {})

    late = sealed.clients[7]
    late.contract = type(late.contract)(sealed.node, sealed.contract.address)
    late.fetch_model()
    receive(status.invitation, late.submit(updates[7]), 50, 1, fresh)
    result = sealed.finish()
    assert (result.absent, result.named, 1 in result.log.posts) == ([], [], True)
    assert_exact(sealed, result, updates)


def test_a_damaged_key_is_replaced(sealed, updates):
    sealed.edges[0].state.storage.sealing_keys.put((1, "key"), b"cut short")
    settle([restart(sealed, 0)])
    assert_exact(sealed, sealed.aggregate(updates), updates)


@pytest.mark.parametrize("distances", ["public", "sealed"])
def test_an_edges_later_disk_and_long_term_key_open_no_old_upload(tmp_path, distances):
    def openers(identity):
        """The keys that open edge 0's box, of its long-term ones and those on its disk."""
        keys = [identity.sealing_key, SealingKey(identity.signing_secret)]
        keys += [SealingKey(data) for data in files() if len(data) == 32]
        return [key for key in keys if opens(key)]

    def opens(key):
        try:
            return receive(invitation, upload, 5, 0, key)
        except Refusal:
            return None

    def files():
        return [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]

    updates = list(np.eye(3, 5) + 1)
    with LocalFederation(clients=3, distances=distances) as federation:
        edge = restart(federation, 0, storage=Storage.on_disk(tmp_path))
        settle([edge])
        federation.begin(updates)
        invitation, upload = federation.contract.status().invitation, federation.clients[0].upload
        federation.finish()
        (key,) = openers(edge.identity)
        seeds = opens(key).seeds.by_coalition
        for _ in range(2):
            federation.aggregate(updates)
        edge.prune()
        assert openers(edge.identity) == []
    disk = b"".join(files())
    for secret in (key.secret, *(seed for coalition, seed in seeds.items() if coalition)):
        assert secret not in disk
        assert secret.hex().encode() not in disk
