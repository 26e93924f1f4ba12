"""Whatever one client or one edge sends over HTTP, it costs the honest edges only so much."""

import errno
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from aiohttp import web

from fl_chain import LocalFederation
from fl_chain.errors import FinalRefusal, Refusal
from fl_chain.network import delays
from fl_chain.network.http_client import Endpoint, HttpClient, HttpTransport
from fl_chain.network.loop import BackgroundLoop
from fl_chain.network.server import EdgeServer
from fl_chain.node import backoff, inbox
from fl_chain.node import transport as requests
from fl_chain.node.scheduler import SequentialScheduler
from fl_chain.protocol.model import Model
from tests.promises.hostile import WrongSeeds, turn

PATIENCE = 60


class Network:
    """A federation in its first round, whose parties talk over loopback. `sent` counts their
    requests by kind and by the edge that they go to. Its clock moves only when a test moves it."""

    def __init__(self, stack, folder, clients=6, dimension=50):
        self.now, self.sent, self.endpoints = 0.0, Counter(), {}
        self._stack, self._dimension = stack, dimension
        self.federation = federation = stack.enter_context(LocalFederation(clients))
        self.edges, self.clients, sent = federation.edges, federation.clients, self.sent

        class Counted(HttpTransport):
            def send(self, edge, request):
                sent[type(request), edge] += 1
                return super().send(edge, request)

        federation.publish(Model.of({"sum": np.zeros(dimension, np.float32)}))
        federation.contract.open_round(federation.owner)
        self.status, size = federation.contract.status(), federation.contract.model_bytes()
        shared = stack.enter_context(closing(HttpClient()))
        for party in self.edges + self.clients:
            http = stack.enter_context(closing(HttpClient())) if party is self.edges[0] else shared
            link = Counted(
                http, party.identity, self.endpoints, lambda: size, lambda _: 2 * PATIENCE, folder
            )
            party.transport = link.among(self.status.seating)
        monitor = SimpleNamespace(answered=lambda *_: None)
        for index, edge in enumerate(self.edges):
            edge.state.transport = edge.transport
            edge.state.refresh()
            server = EdgeServer(edge.handler, monitor, folder / str(index))
            self._reach(index, stack.enter_context(server.listening("127.0.0.1", 0, None)))

    def upload(self, seat, deceived=None):
        """A client's upload, with bad boxes for the edges in `deceived`."""
        client = self.clients[seat]
        if deceived:
            turn(client, WrongSeeds, deceived=deceived)
        update = np.ones(self._dimension)
        return client.deal(self.status.invitation, seat, update, self.status.now)

    def submit(self, upload):
        """Sends an upload to edge 0, and gives the edges that signed for it."""
        receipts = self.clients[upload.seat].transport.send(0, requests.Submit(upload))
        return [receipt.edge for receipt in receipts]

    def poll(self, times, seconds):
        """Lets edge 0 spread its uploads, as its steps do."""
        for _ in range(times):
            self.now += seconds
            self.edges[0].state.inbox.spread(SequentialScheduler())

    def impersonate(self, edge, answer):
        """Puts a server in an edge's place, that wants every upload and has `answer` take it."""

        async def handle(request):
            if request.path == "/v1/session":
                return web.Response(body=bytes(16))
            if request.path == "/v1/offer":
                return web.json_response(list(range(len(self.clients))))
            return await answer(request)

        async def serve():
            runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            return runner

        loop = self._stack.enter_context(closing(BackgroundLoop()))
        runner = loop.run(serve())
        self._stack.callback(lambda: loop.run(runner.cleanup()))
        self._reach(edge, runner.addresses[0][1])

    def stall(self, edge, caller):
        """Makes an edge's handler hang on one party's requests. Gives a list of those."""
        handler, release, held = self.edges[edge].handler, threading.Event(), []
        honest = handler.handle

        def handle(account, request):
            if account == caller.identity.address:
                held.append(request)
                release.wait()
            return honest(account, request)

        handler.handle = handle
        self.pool = self._stack.enter_context(ThreadPoolExecutor(80))
        self._stack.callback(release.set)
        return held

    def _reach(self, edge, port):
        self.endpoints[self.edges[edge].identity.address] = Endpoint(f"http://127.0.0.1:{port}")


@pytest.fixture
def connect(tmp_path, monkeypatch):
    with ExitStack() as stack:

        def connect(**options):
            network = Network(stack, tmp_path, **options)
            for module in (backoff, delays):
                monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: network.now))
            return network

        yield connect


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def answered(times, ask):
    """How many of so many requests are not refused."""
    count = 0
    for _ in range(times):
        with suppress(Refusal):
            ask()
            count += 1
    return count


def test_an_upload_with_a_bad_box_is_relayed_once_to_the_edge_that_refuses_it(connect):
    network = connect()
    assert network.submit(network.upload(5, deceived=[1])) == [0, 2]
    network.poll(20, seconds=1000)
    assert [network.sent[requests.Relay, peer] for peer in range(1, 5)] == [1] * 4


def test_relaying_outlasts_a_full_disk_and_a_peer_that_is_on_another_branch(connect, monkeypatch):
    network = connect()
    full, astray = network.edges[1].state, network.edges[2].state.inbox

    def put(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as faults:
        faults.setattr(full.storage.uploads, "put", put)
        faults.setattr(astray, "invitation", replace(astray.invitation, model_hash=bytes(32)))
        assert network.submit(network.upload(0)) == [0, 3]
        network.poll(12, seconds=10**5)
    network.poll(1, seconds=network.status.seating.deadlines.relay / 4)
    assert [list(edge.state.inbox.held) for edge in network.edges] == [[0]] * 5


def test_a_peer_that_wants_uploads_and_hangs_up_is_tried_less_often_but_gets_each_new_one(connect):
    network = connect()

    async def hang_up(request):
        request.transport.abort()
        return web.Response()

    network.impersonate(4, hang_up)
    network.submit(network.upload(0))
    network.poll(500, seconds=2)
    assert network.sent[requests.Relay, 4] == 6
    network.submit(network.upload(1))
    network.poll(1, seconds=0)
    assert network.sent[requests.Relay, 4] == 7


def test_a_peer_that_keeps_one_byte_of_each_transfer_gets_only_a_few(connect):
    network, transfers = connect(dimension=2**18), []
    upload = network.upload(0)

    async def nibble(request):
        await request.content.read()
        if "parcels" in request.path:
            transfers.append(request.content_length)
            return web.Response(status=204 if len(transfers) < 30 else 500)
        size = len(upload.masked_vector)
        return web.json_response({"ticket": "00", "from": len(transfers), "size": size}, status=202)

    network.impersonate(1, nibble)
    with pytest.raises(Refusal, match="keeps too little"):
        network.edges[0].transport.send(1, requests.Relay(upload))
    assert sum(transfers) < 10 * upload.size


def test_a_repeated_submit_or_download_is_not_relayed_again_and_soon_has_to_wait(connect):
    network = connect(dimension=2**15)
    upload = network.upload(0)
    assert answered(20, lambda: network.submit(upload)) == 8
    assert sum(count for (kind, _), count in network.sent.items() if kind is requests.Relay) == 1

    greedy, other = (client.transport for client in network.clients[:2])
    download = requests.GetModel(network.status.model_hash)
    assert answered(20, lambda: greedy.send(0, download)) == 8
    assert other.send(0, download)
    network.now += 60
    assert greedy.send(0, download)
    assert network.submit(upload) == [0, 1]


def test_a_sender_has_one_unsound_upload_verified_and_spoils_the_seat_for_no_other(
    connect, monkeypatch
):
    network, verified, receive = connect(), [], inbox.receive
    monkeypatch.setattr(inbox, "receive", lambda *given: verified.append(1) or receive(*given))
    honest = network.upload(0)
    forged = requests.Relay(replace(honest, masked_vector=bytes(len(honest.masked_vector))))
    for _ in range(5):
        with pytest.raises(FinalRefusal, match="seed does not match"):
            network.submit(network.upload(5, deceived=[0]))
        with pytest.raises(FinalRefusal, match="vector does not match"):
            network.edges[4].transport.send(0, forged)
    assert len(verified) == 2
    assert network.submit(honest) == [0, 1]


def test_requests_about_later_rounds_do_not_each_cost_a_call_to_the_chain(connect, monkeypatch):
    network, calls = connect(), []
    node, request = network.federation.node, network.federation.node.request
    monkeypatch.setattr(node, "request", lambda *given: calls.append(1) or request(*given))
    link = network.clients[0].transport
    for number in range(2, 22):
        for asked in (requests.GetUpload(number, 0), requests.PutModel(bytes([number]) * 32, b"")):
            with pytest.raises(Refusal):
                link.send(0, asked)
    assert len(calls) <= 8
    assert network.submit(network.upload(0)) == [0, 1]


def test_clients_and_a_stalling_edge_hold_no_thread_that_an_honest_client_needs(connect):
    network = connect(clients=20)
    network.stall(1, caller=network.edges[0])
    for seat in range(1, 18):
        upload = network.upload(seat)
        for _ in range(4 if seat < 5 else 1):
            network.pool.submit(network.submit, upload)
    wait_until(lambda: network.sent[requests.Relay, 1] == 17)
    network.now += 2
    assert network.pool.submit(network.submit, network.upload(0)).result(PATIENCE) == [0, 2]


def test_one_edges_requests_wait_behind_its_own_and_not_in_front_of_others(connect):
    network = connect()
    held = network.stall(0, caller=network.edges[4])
    download = requests.GetModel(network.status.model_hash)
    flood = [network.pool.submit(network.edges[4].transport.send, 0, download) for _ in range(33)]
    wait_until(lambda: held and any(request.done() for request in flood))
    assert network.pool.submit(network.clients[0].transport.send, 0, download).result(PATIENCE)
    assert len(held) <= 2


def test_a_stall_counts_long_after_its_end_whatever_is_answered_quickly_meanwhile(connect):
    network = connect()
    link, handler = network.edges[0].transport, network.edges[1].handler
    honest = handler.handle

    def stall_once(caller, request):
        network.now += 1200
        handler.handle = honest
        return honest(caller, request)

    handler.handle = stall_once
    for _ in range(2):
        link.send(1, requests.Offer(1, {}))
    network.now += 3600
    assert link.quickest_first([1, 2]) == [2, 1]
    network.now += 10**4
    assert link.quickest_first([1, 2]) == [1, 2]
