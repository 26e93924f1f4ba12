"""Inboxes that call one another directly. Any peer's answers can be replaced."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations

import pytest

from fl_chain.errors import Refusal
from fl_chain.node.inbox import Inbox
from fl_chain.node.relays import longest_wait
from fl_chain.node.scheduler import SequentialScheduler
from fl_chain.node.storage import MemoryStore, uploads_on_disk
from fl_chain.node.transport import GetSeeds, GetUpload, Offer, Relay
from fl_chain.protocol.boxes import SealingKey
from fl_chain.protocol.identity import manifest_digest, receipt_digest, signed_by
from fl_chain.protocol.messages import Manifest
from fl_chain.protocol.upload import verify
from tests.protocol.parties import Parties

DIMENSION = 3


class Edges(Parties):
    """`answers` maps a peer to a function of the request and of a function that gives the honest
    answer. `asked` lists each request with the peer that got it."""

    def __init__(self, **counts):
        super().__init__(**counts)
        self.answers, self.asked, self.slow = {}, [], set()
        self.inboxes = [self.start(edge, MemoryStore()) for edge in range(len(self.edges))]

    def start(self, edge, store, invitation=None):
        invitation, link = invitation or self.invitation, Link(self, edge)
        return Inbox(invitation, DIMENSION, edge, self.edges[edge], self.keys[edge], link, store)

    def hand(self, upload, *edges):
        for edge in edges:
            self.inboxes[edge].accept(upload)
        return {upload.seat: upload.manifest_hash}

    def holders(self, upload):
        return [i.edge for i in self.inboxes if i.holds(upload.seat, upload.manifest_hash)]

    def peers_asked(self, kind):
        return [peer for peer, request in self.asked if isinstance(request, kind)]

    def seeds_for(self, edge, seeds):
        return {c: seed for c, seed in seeds.by_coalition.items() if edge not in c}

    def deal_with_a_bad_box(self, edge, seeds):
        """Seat 0's upload, in which this edge's box holds other seeds than the committed ones."""
        upload = self.deal(seeds=seeds)
        manifest = Manifest.decode(upload.manifest, self.seating)
        boxes, own = list(manifest.boxes), self.seating.coalitions_without(edge)
        boxes[edge] = self.draw(0).seal(own, self.keys[edge].public)
        upload = replace(upload, manifest=replace(manifest, boxes=tuple(boxes)).encode())
        signed = manifest_digest(self.seating, upload.round, 0, upload.norm, upload.manifest_hash)
        return replace(upload, signature=self.clients[0].sign(signed))


class Link:
    def __init__(self, edges, caller):
        self._edges, self._caller = edges, edges.edges[caller].address

    def quickest_first(self, peers):
        return sorted(peers, key=self._edges.slow.__contains__)

    def send(self, peer, request):
        self._edges.asked.append((peer, request))
        answer = self._edges.answers.get(peer, lambda _, honest: honest())
        return answer(request, lambda: self._honest(self._edges.inboxes[peer], request))

    def _honest(self, inbox, request):
        match request:
            case Offer(_, hashes):
                return {seat for seat in hashes if seat not in inbox.held}
            case Relay(upload):
                inbox.accept(upload)
                return [inbox.receipt(upload)]
            case GetUpload(_, seat):
                return inbox.upload(seat)
            case GetSeeds(_, seat, coalitions, reply_key):
                return inbox.box_seeds(seat, coalitions, self._caller, reply_key)


def dead(request, honest):
    raise Refusal("connection refused")


def only(kind, answer):
    return lambda request, honest: answer(request, honest) if type(request) is kind else honest()


def flipped(data, place=-8):
    data = bytearray(data[:])
    data[place] ^= 1
    return bytes(data)


def spread(inbox):
    return inbox.spread(SequentialScheduler())


@pytest.fixture
def edges():
    return Edges()


@pytest.fixture
def inbox(edges):
    return edges.inboxes[0]


def test_an_upload_is_held_with_exactly_the_seeds_that_this_edge_may_have(edges):
    seeds = edges.draw(2)
    upload, inbox = edges.deal(2, seeds=seeds), edges.inboxes[1]
    assert not inbox.holds(2, upload.manifest_hash)
    inbox.accept(upload)
    assert (inbox.upload(2), inbox.holds(2, upload.manifest_hash)) == (upload, True)
    assert not inbox.holds(2, bytes(32))
    assert inbox.held[2].seeds.by_coalition == edges.seeds_for(1, seeds)
    with pytest.raises(Refusal, match="holds no upload for seat 0"):
        inbox.upload(0)


def test_a_receipt_is_this_edges_signature_on_this_upload(edges):
    upload = edges.deal(2)
    receipt = edges.inboxes[3].receipt(upload)
    signed = receipt_digest(edges.seating, 3, 2, upload.manifest_hash)
    assert receipt.edge == 3
    assert signed_by(edges.edges[3].address, signed, receipt.signature)


def test_the_head_is_checked_without_the_vector(edges, inbox):
    upload = edges.deal()
    head = replace(upload, masked_vector=b"")
    assert (inbox.check_head(head), inbox.held) == (False, {})
    with pytest.raises(Refusal, match="not signed by the client"):
        inbox.check_head(replace(head, norm=upload.norm + 1))
    inbox.accept(upload)
    assert inbox.check_head(head) is True


@pytest.mark.parametrize(
    ("cause", "spoil"),
    [
        ("does not match the manifest", lambda u: {"masked_vector": flipped(u.masked_vector)}),
        ("has 16 bytes, not 24", lambda u: {"masked_vector": u.masked_vector[:16]}),
        ("not signed by the client in seat 1", lambda _: {"seat": 1}),
        ("has no seat 200", lambda _: {"seat": 200}),
        ("for round 4, not 3", lambda _: {"round": 4}),
    ],
)
def test_an_unsound_upload_is_not_kept_and_takes_no_seat(edges, cause, spoil):
    upload, store = edges.deal(), MemoryStore()
    inbox = edges.start(0, store)
    with pytest.raises(Refusal, match=cause):
        inbox.accept(replace(upload, **spoil(upload)), edges.edges[1].address)
    assert (inbox.held, store.list_keys()) == ({}, [])
    inbox.accept(upload, edges.clients[0].address)
    assert inbox.upload(0) == upload


def test_a_second_manifest_is_refused_and_so_is_the_first_with_another_norm(edges, inbox):
    first = edges.deal()
    inbox.accept(first)
    signed = manifest_digest(edges.seating, 3, 0, first.norm + 1, first.manifest_hash)
    longer = replace(first, norm=first.norm + 1, signature=edges.clients[0].sign(signed))
    for second in (edges.deal(), longer):
        for take in (inbox.check_head, inbox.accept):
            with pytest.raises(Refusal, match="seat 0 already sent another upload"):
                take(second)
    assert inbox.upload(0) == first


def test_sending_an_upload_again_cannot_replace_its_vector(edges, inbox):
    upload = edges.deal()
    for vector in (upload.masked_vector, b"", flipped(upload.masked_vector)):
        inbox.accept(replace(upload, masked_vector=vector))
        assert inbox.upload(0) == upload


def test_of_two_manifests_at_once_only_one_is_accepted(edges):
    """The second arrives while the first is being written."""
    first, second = edges.deal(), edges.deal()
    writing, arrived = threading.Event(), threading.Event()

    class SlowStore(MemoryStore):
        def put(self, key, item):
            writing.set()
            assert arrived.wait(30)
            return super().put(key, item)

    class Announced:
        def __getattr__(self, name):
            arrived.set()
            return getattr(second, name)

    inbox = edges.start(0, SlowStore())
    with ThreadPoolExecutor(1) as pool:
        accepting = pool.submit(inbox.accept, first)
        assert writing.wait(30)
        with pytest.raises(Refusal, match="already sent another upload"):
            inbox.accept(Announced())
        accepting.result()
    assert inbox.upload(0) == first


def test_an_upload_that_could_not_be_stored_is_not_held(edges):
    class FullStore(MemoryStore):
        def put(self, key, item):
            raise OSError("the disk is full")

    inbox = edges.start(0, FullStore())
    with pytest.raises(OSError, match="full"):
        inbox.accept(edges.deal())
    assert inbox.held == {}


def test_a_held_vector_is_the_stored_one_so_that_the_senders_can_be_freed(edges, tmp_path):
    upload, inbox = edges.deal(), edges.start(0, uploads_on_disk(tmp_path))
    buffer = bytearray(upload.masked_vector)
    inbox.accept(replace(upload, masked_vector=buffer))
    buffer.clear()
    assert inbox.upload(0).masked_vector[:] == upload.masked_vector


def test_a_restart_keeps_the_uploads_their_seeds_and_the_promise_to_spread_them(edges, tmp_path):
    before, uploads = edges.start(0, uploads_on_disk(tmp_path)), [edges.deal(0), edges.deal(3)]
    for upload in uploads:
        before.accept(upload)
    after = edges.inboxes[0] = edges.start(0, uploads_on_disk(tmp_path))
    assert [after.held[seat].seeds for seat in (0, 3)] == [before.held[s].seeds for s in (0, 3)]
    with pytest.raises(Refusal, match="already sent another upload"):
        after.accept(edges.deal(3))
    assert spread(after)
    assert [edges.holders(upload) for upload in uploads] == [[0, 1, 2, 3, 4]] * 2


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:200], id="cut in the manifest"),
        pytest.param(lambda data: data[:-8], id="cut in the vector"),
        pytest.param(lambda data: data + bytes(8), id="longer"),
        pytest.param(lambda data: flipped(data, 0), id="format"),
        pytest.param(lambda data: flipped(data, 9), id="seat"),
        pytest.param(lambda data: flipped(data, 21), id="norm"),
        pytest.param(lambda data: flipped(data, 400), id="manifest"),
        pytest.param(lambda data: flipped(data, -32), id="proof"),
        pytest.param(flipped, id="vector"),
    ],
)
def test_a_damaged_stored_upload_is_dropped_alone_and_can_be_sent_again(edges, tmp_path, damage):
    inbox, upload = edges.start(0, uploads_on_disk(tmp_path)), edges.deal(0)
    inbox.accept(upload)
    inbox.accept(edges.deal(2))
    path = tmp_path / "uploads/3-0"
    path.write_bytes(damage(path.read_bytes()))
    inbox = edges.start(0, uploads_on_disk(tmp_path))
    assert inbox.held.keys() == {2}
    inbox.accept(upload)
    assert edges.start(0, uploads_on_disk(tmp_path)).held.keys() == {0, 2}


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda _: {"round": 2}, id="round"),
        pytest.param(lambda _: {"model_hash": b"\x02" * 32}, id="branch"),
        pytest.param(lambda s: {"seating": replace(s, contract=b"\x0d" * 20)}, id="contract"),
        pytest.param(lambda s: {"seating": replace(s, chain_id=8)}, id="chain"),
    ],
)
def test_a_stored_upload_from_elsewhere_is_not_taken_up(edges, tmp_path, change):
    upload, store = edges.deal(), uploads_on_disk(tmp_path)
    present = replace(edges.invitation, **change(edges.seating))
    for number in (2, 3):
        store.put((number, "0"), upload)
    assert edges.start(0, store).held.keys() == {0}
    assert edges.start(0, store, present).held == {}


@pytest.mark.parametrize("counts", [{}, {"edges": 5, "t": 2, "e": 0}])
def test_a_peer_gets_a_seed_only_if_it_is_outside_its_coalition(counts):
    edges = Edges(**counts)
    seeds = edges.draw(0)
    edges.hand(edges.deal(seeds=seeds), 0)
    inbox, reply_key = edges.inboxes[0], SealingKey()
    for peer, identity in list(enumerate(edges.edges))[1:]:
        allowed = tuple(c for c in seeds.by_coalition if peer not in c and 0 not in c)[::-1]
        box = inbox.box_seeds(0, allowed, identity.address, reply_key.public)
        opened = inbox.held[0].verified.unseal(box, reply_key, allowed)
        assert opened.by_coalition == {c: seeds.by_coalition[c] for c in allowed}
        for other in (identity.sealing_key, *edges.keys):
            with pytest.raises(Refusal, match="not sealed for this key"):
                inbox.held[0].verified.unseal(box, other, allowed)
        for own in (c for c in seeds.by_coalition if peer in c):
            for asked in ((own,), (*allowed, own)):
                with pytest.raises(Refusal, match=f"edge {peer} may not have the seed"):
                    inbox.box_seeds(0, asked, identity.address, reply_key.public)


@pytest.mark.parametrize(
    ("cause", "seat", "asked"),
    [
        ("repeats a seed", 0, ((2,), (2,))),
        ("does not hold", 0, ((0,),)),
        ("does not hold", 0, ((9,),)),
        ("does not hold", 0, ((2, 3),)),
        ("does not hold", 0, ((),)),
        ("holds no upload for seat 1", 1, ((2,),)),
    ],
)
def test_a_request_for_seeds_that_are_not_there_is_refused(edges, inbox, cause, seat, asked):
    inbox.accept(edges.deal())
    with pytest.raises(Refusal, match=cause):
        inbox.box_seeds(seat, asked, edges.edges[1].address, SealingKey().public)


@pytest.mark.parametrize(
    ("edge", "wanted", "slow", "signers"),
    [
        (0, 0, set(), []),
        (0, 1, set(), [1]),
        (3, 2, set(), [4, 0]),
        (3, 2, {4}, [0, 1]),
        (2, 9, set(), [3, 4, 0, 1]),
    ],
)
def test_a_relay_starts_at_the_next_quick_edge_and_stops_at_enough(
    edges, edge, wanted, slow, signers
):
    upload, edges.slow = edges.deal(), slow
    edges.hand(upload, edge)
    assert [receipt.edge for receipt in edges.inboxes[edge].relay(0, wanted)] == signers
    assert edges.holders(upload) == sorted([edge, *signers])


def test_a_relay_counts_one_receipt_from_each_peer_that_gives_any(edges, inbox):
    inbox.accept(edges.deal())
    edges.answers = {1: dead, 2: lambda *_: [], 3: lambda _, honest: honest() * 3}
    assert [receipt.edge for receipt in inbox.relay(0, 2)] == [3, 4]


def test_spreading_sends_each_peer_only_what_it_lacks_and_then_rests(edges, inbox):
    assert (spread(inbox), edges.asked) == (False, [])
    first, second = edges.deal(0), edges.deal(1)
    edges.hand(first, 0, 2)
    inbox.relay(0, 1)
    assert spread(inbox)
    assert (edges.peers_asked(Offer), edges.peers_asked(Relay)) == ([2, 3, 4], [1, 3, 4])
    edges.asked.clear()
    assert (spread(inbox), edges.asked) == (False, [])

    news = edges.hand(second, 0)
    assert spread(inbox)
    assert [r for _, r in edges.asked if isinstance(r, Offer)] == [Offer(3, news)] * 4
    assert edges.holders(first) == edges.holders(second) == [0, 1, 2, 3, 4]


def test_an_offer_that_nobody_wants_is_no_progress(edges, inbox):
    edges.hand(edges.deal(), *range(5))
    assert (spread(inbox), spread(inbox), edges.peers_asked(Offer)) == (False, False, [1, 2, 3, 4])


@pytest.mark.parametrize("answer", [dead, only(Relay, dead)], ids=["the offer", "the upload"])
def test_a_peer_that_refuses_is_tried_until_it_takes_the_upload(edges, inbox, answer, monkeypatch):
    upload, edges.answers[1] = edges.deal(), answer
    inbox.accept(upload)
    assert (spread(inbox), spread(inbox), edges.holders(upload)) == (True, False, [0, 2, 3, 4])
    edges.answers.clear()
    later = time.monotonic() + longest_wait(edges.seating)
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert (spread(inbox), edges.holders(upload)) == (True, [0, 1, 2, 3, 4])


def test_a_peer_that_wants_everything_gets_each_upload_once(edges, inbox):
    edges.answers[1] = only(Offer, lambda *_: set(range(256)))
    for seat in (0, 1):
        inbox.accept(edges.deal(seat))
        assert (spread(inbox), spread(inbox)) == (True, False)
    assert [r.upload.seat for peer, r in edges.asked if peer == 1 and type(r) is Relay] == [0, 1]


def test_each_peer_has_an_exchange_of_its_own(edges, inbox):
    class Postponing(dict):
        def exchange(self, name, work):
            self[name] = work
            return False

    inbox.accept(edges.deal())
    assert (inbox.spread(scheduler := Postponing()), edges.asked) == (False, [])
    assert [work() for work in scheduler.values()] == [True] * 4
    assert edges.peers_asked(Relay) == [1, 2, 3, 4]


def test_uploads_that_are_held_are_given_in_the_order_asked_with_no_peers_help(edges, inbox):
    hashes = edges.hand(edges.deal(2), 0) | edges.hand(edges.deal(0), 0)
    inbox.accept(edges.deal(1))
    assert [held.verified.upload.seat for held in inbox.complete(hashes)] == [2, 0]
    assert edges.asked == []


def test_the_recorded_upload_replaces_another_that_its_client_sent_here(edges, tmp_path):
    seeds, inbox = edges.draw(0), edges.start(0, uploads_on_disk(tmp_path))
    inbox.accept(edges.deal())
    hashes = edges.hand(edges.deal(seeds=seeds), 2, 3, 4)
    assert inbox.complete(hashes)[0].seeds.by_coalition == edges.seeds_for(0, seeds)
    assert inbox.holds(0, hashes[0])
    assert edges.start(0, uploads_on_disk(tmp_path)).holds(0, hashes[0])


@pytest.mark.parametrize(
    "lie", ["refusal", "another manifest", "another seat", "vector", "norm", "signature"]
)
def test_a_wrong_upload_from_one_peer_is_passed_over(edges, inbox, lie):
    upload = edges.deal()
    wrong = {
        "another manifest": edges.deal(),
        "another seat": edges.deal(1),
        "vector": replace(upload, masked_vector=flipped(upload.masked_vector)),
        "norm": replace(upload, norm=upload.norm + 1),
        "signature": replace(upload, signature=bytes(64)),
    }
    edges.answers[1] = only(GetUpload, dead if lie == "refusal" else lambda *_: wrong[lie])
    (held,) = inbox.complete(edges.hand(upload, 1, 3, 4))
    assert (held.verified.upload, inbox.held.keys()) == (upload, {0})
    assert edges.peers_asked(GetUpload) == [1, 2, 3]


@pytest.mark.parametrize("lie", ["refusal", "empty", "damaged", "too few", "other seeds"])
def test_wrong_seeds_from_one_peer_are_passed_over(edges, inbox, lie):
    seeds = edges.draw(0)
    answers = {
        "refusal": dead,
        "empty": lambda *_: b"",
        "damaged": lambda _, honest: flipped(honest()),
        "too few": lambda r, _: seeds.seal(r.coalitions[1:], r.reply_key),
        "other seeds": lambda r, _: edges.draw(0).seal(r.coalitions, r.reply_key),
    }
    edges.answers[1] = only(GetSeeds, answers[lie])
    (held,) = inbox.complete(edges.hand(edges.deal(seeds=seeds), 1, 2, 3))
    assert held.seeds.by_coalition == edges.seeds_for(0, seeds)
    assert edges.peers_asked(GetSeeds) == [1, 2, 3]


@pytest.mark.parametrize("counts", [{}, {"edges": 5, "t": 2, "e": 0}])
def test_any_t_plus_one_holders_make_up_for_a_bad_box(counts):
    edges = Edges(**counts)
    seeds = edges.draw(0)
    upload = edges.deal_with_a_bad_box(0, seeds)
    with pytest.raises(Refusal, match="does not match its commitment"):
        edges.hand(upload, 0)
    hashes = edges.hand(upload, 1, 2, 3, 4)
    for holders in combinations(range(1, 5), edges.thresholds.colluding + 1):
        edges.answers = {peer: dead for peer in range(1, 5) if peer not in holders}
        (held,) = edges.start(0, MemoryStore()).complete(hashes)
        assert held.seeds.by_coalition == edges.seeds_for(0, seeds)
    asked = [(p, c) for p, r in edges.asked if isinstance(r, GetSeeds) for c in r.coalitions]
    assert not [coalition for peer, coalition in asked if {0, peer} & set(coalition)]


def test_each_recovery_has_its_seeds_sealed_to_a_key_of_its_own(edges):
    hashes = edges.hand(edges.deal_with_a_bad_box(0, edges.draw(0)), 1, 2)
    for _ in range(2):
        edges.start(0, MemoryStore()).complete(hashes)
    used = {request.reply_key for _, request in edges.asked if isinstance(request, GetSeeds)}
    assert len(used - {edges.keys[0].public, edges.edges[0].sealing_key.public}) == len(used) == 2


def test_seeds_from_peers_stay_off_the_disk_and_are_fetched_again(edges, tmp_path):
    seeds = edges.draw(0)
    hashes = edges.hand(edges.deal_with_a_bad_box(0, seeds), 1, 2)
    for _ in range(2):
        (held,) = edges.start(0, uploads_on_disk(tmp_path)).complete(hashes)
        assert held.seeds.by_coalition == edges.seeds_for(0, seeds)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "uploads").iterdir())
    assert held.verified.upload.manifest in stored
    assert not any(seed in stored for seed in seeds.by_coalition.values())


@pytest.mark.parametrize(
    ("holders", "cause"),
    [([], "no peer gave the recorded upload for seat 0"), ([3], "did not give all the seeds")],
)
def test_with_too_few_holders_nothing_is_kept_and_a_later_try_succeeds(edges, holders, cause):
    upload, store = edges.deal(), MemoryStore()
    inbox, hashes = edges.start(0, store), edges.hand(upload, *holders)
    with pytest.raises(Refusal, match=cause):
        inbox.complete(hashes)
    assert (inbox.held, store.list_keys()) == ({}, [])
    edges.hand(upload, 3, 4)
    assert inbox.complete(hashes)[0].verified == verify(edges.invitation, upload, DIMENSION)
