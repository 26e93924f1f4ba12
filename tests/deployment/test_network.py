"""A real edge's HTTP service, under bad requests and bad connections."""

import asyncio
import resource
import socket
import ssl
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest
from aiohttp import web

from fl_chain.deployment.training import client_workload
from fl_chain.errors import Refusal
from fl_chain.learning.sites import local_update
from fl_chain.network import wire
from fl_chain.network.authentication import sign_request
from fl_chain.network.http_client import Endpoint, HttpClient, HttpTransport
from fl_chain.network.loop import BackgroundLoop
from fl_chain.node import transport as requests
from fl_chain.node.client import Client
from fl_chain.node.storage import uploads_on_disk
from fl_chain.protocol.identity import Identity, domain_separator
from tests.deployment.cluster import Cluster, free_port
from tests.deployment.oracle import one_thread, wrongs


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """In its first round, which waits for client0. An upload is 3 MB."""
    with Cluster(
        tmp_path_factory.mktemp("network"), features=3000, deadlines={"relay": 60}, rounds=1
    ) as cluster:
        cluster.clients.remove("client0")
        cluster.deploy().start_all()
        for name in cluster.clients:
            cluster.await_log(name, "round 1: uploaded")
        yield cluster


@contextmanager
def dialling(cluster, name, tmp_path, **endpoints):
    known = cluster.file.endpoints | {
        cluster.identities[n].address: e for n, e in endpoints.items()
    }
    with closing(HttpClient()) as http_client:
        link = HttpTransport(
            http_client,
            cluster.identities[name],
            known,
            cluster.contract.model_bytes,
            lambda _: 5,
            tmp_path / "spool",
        )
        link.clear_spool()
        yield link.among(cluster.contract.status().seating)


def connect(cluster):
    raw = socket.create_connection(("127.0.0.1", cluster.ports["edge0"]), timeout=10)
    return ssl._create_unverified_context().wrap_socket(raw)


def exchange(cluster, data):
    """The status and the body of edge0's answer."""
    with connect(cluster) as line:
        line.sendall(data)
        head, _, body = line.makefile("rb").read().partition(b"\r\n\r\n")
    return int(head.split()[1]), body


def signed(cluster, signer, path, body, length=None, edge="edge0", sent=None):
    session = exchange(cluster, b"GET /v1/session HTTP/1.0\r\n\r\n")[1]
    audience = domain_separator(31337, cluster.contract.address) + cluster.identities[edge].address
    signer = cluster.identities.get(signer) or Identity()
    header = sign_request(signer, audience, session, f"POST {path}", body)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nAuthorization: {header}\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + (
        body if sent is None else sent
    )


def test_bad_requests_get_quick_refusals_under_a_memory_cap(cluster, rng):
    pid = cluster.pid("edge0")
    edge, status = psutil.Process(pid), cluster.contract.status()
    resource.prlimit(pid, resource.RLIMIT_DATA, (edge.memory_info().data + 2**28,) * 2)
    before = edge.memory_info().rss
    _, model, _ = wire.encode_request(requests.GetModel(status.model_hash))
    _, seeds, _ = wire.encode_request(requests.GetSeeds(1, 1, ((2,),), bytes(32)))
    honest = signed(cluster, "client1", "/v1/get-model", model)
    assert exchange(cluster, honest)[0] == 200
    huge = b"POST /v1/submit HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n"
    for expected, cause, data in [
        (403, b"replay", honest),
        (401, b"not signed", huge),
        (403, b"enrolled party", signed(cluster, "stranger", "/v1/get-model", model)),
        (403, b"for this edge", signed(cluster, "client1", "/v1/get-model", model, edge="edge1")),
        (
            403,
            b"for this edge",
            signed(cluster, "edge1", "/v1/offer", seeds).replace(b"offer", b"get-seeds"),
        ),
        (
            403,
            b"not the one that was signed",
            signed(cluster, "client1", "/v1/get-model", model, sent=model[::-1]),
        ),
        (413, b"the limit is", signed(cluster, "client1", "/v1/submit", b"", length=2**40)),
        (403, b"only edges", signed(cluster, "client1", "/v1/get-seeds", seeds)),
        (403, b"only the owner", signed(cluster, "client1", "/v1/put-model", status.model_hash)),
        (403, b"no such transfer", signed(cluster, "client1", "/v1/parcels/00", b"", 2**40)),
        (403, b"cut short", signed(cluster, "client1", "/v1/submit", b"\x01")),
    ]:
        answer = exchange(cluster, data)
        assert (answer[0], cause in answer[1]) == (expected, True), answer

    upload = uploads_on_disk(cluster.state("client1")).get((1, "signed"))
    samples = [requests.Relay(upload), requests.Offer(1, {1: bytes(32)}), requests.GetUpload(1, 0)]
    samples += [
        requests.GetSeeds(1, 1, ((2,),), bytes(32)),
        requests.GetShareOfSum(1, bytes(32)),
        requests.GetModel(b""),
    ]
    for _ in range(240):
        name, body, _ = wire.encode_request(samples[rng.integers(len(samples))])
        place = rng.integers(min(len(body), 110))
        junk = [rng.bytes(1), b"-1", b"9" * 30, b"[" * 5000, b"", b"null"][rng.integers(6)]
        body = body[:place] + junk + body[place + 1 :][: rng.choice([0, 10**6], p=[0.2, 0.8])]
        assert exchange(cluster, signed(cluster, "edge1", f"/v1/{name}", body))[0] in (200, 403)
    for length in rng.integers(1, len(honest), 60):
        with connect(cluster) as line, suppress(OSError):
            line.sendall(
                [signed(cluster, "client1", "/v1/get-model", model)[:length], rng.bytes(length)][
                    length % 2
                ]
            )
    idle = [connect(cluster) for _ in range(50)]
    assert exchange(cluster, signed(cluster, "client1", "/v1/get-model", model))[0] == 200
    for line in idle:
        line.close()
    assert edge.memory_info().rss < before + 2**26
    assert not [line for line in cluster.logs["edge0"] if "Traceback" in line]


def test_a_download_goes_on_from_where_each_connection_broke(cluster, tmp_path):
    line = cluster.board.add("flaky", cluster.ports["edge0"])
    line.breaks_after = 1_200_000
    endpoint = replace(
        cluster.file.endpoints[cluster.identities["edge0"].address],
        url=f"https://127.0.0.1:{line.port}",
    )
    with dialling(cluster, "edge1", tmp_path, edge0=endpoint) as link:
        fetched = link.send(0, requests.GetUpload(1, 1))
    sent = uploads_on_disk(cluster.state("client1")).get((1, "signed"))
    assert (fetched.head(), fetched.masked_vector[:]) == (sent.head(), sent.masked_vector[:])
    assert sent.size > 2 * line.breaks_after
    assert not list((tmp_path / "spool").iterdir())


def test_another_certificate_is_refused_and_so_is_an_unvouched_one(cluster, tmp_path):
    url = f"https://127.0.0.1:{cluster.ports['edge0']}"
    for certificate, cause in (
        (bytes(32), "certificate is not the one"),
        (None, "CERTIFICATE_VERIFY"),
    ):
        with (
            dialling(cluster, "edge1", tmp_path, edge0=Endpoint(url, certificate)) as link,
            pytest.raises(Refusal, match=cause),
        ):
            link.send(0, requests.GetUpload(1, 1))


@pytest.mark.parametrize(
    ("length", "cause"), [(10**12, "longer than"), (10**5, "did not answer within 5 s")]
)
def test_an_edge_that_floods_or_trickles_is_dropped_and_then_asked_last(
    cluster, tmp_path, length, cause
):
    async def answer(request):
        if request.method == "GET":
            return web.Response(body=bytes(16))
        response = web.StreamResponse(headers={"Content-Length": str(length)})
        await response.prepare(request)
        with suppress(ConnectionError):
            while True:
                await response.write(b"x")
                await asyncio.sleep(0.05)
        return response

    async def serve():
        runner = web.ServerRunner(web.Server(answer), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        return runner

    port = free_port()
    with closing(BackgroundLoop()) as loop:
        runner = loop.run(serve())
        with dialling(
            cluster, "client1", tmp_path, edge0=Endpoint(f"http://127.0.0.1:{port}")
        ) as link:
            with pytest.raises(Refusal, match=cause):
                link.send(0, requests.GetModel(bytes(32)))
            assert link.quickest_first([0, 1]) == ([0, 1] if length > 10**5 else [1, 0])
        loop.run(runner.cleanup())


def test_a_restarted_client_resends_its_one_upload_over_breaking_lines_and_the_round_is_unharmed(
    cluster, tmp_path
):
    file, identity = cluster.file, cluster.identities["client0"]
    settings = file.settings([{"data.source": cluster.folder / "client0.npz"}])
    site = client_workload(settings, file.plan.declared_schema, 0, True).sites[0]
    dead = {name: Endpoint(f"http://127.0.0.1:{free_port()}") for name in cluster.edges}
    with dialling(cluster, "client0", tmp_path) as link:
        first = Client(identity, cluster.contract, link, uploads_on_disk(tmp_path))
        with one_thread():
            update = local_update(site, first.fetch_model(), 0, 0, 0)
    with (
        dialling(cluster, "client0", tmp_path, **dead) as first.transport,
        pytest.raises(Refusal, match="0 of 2"),
    ):
        first.submit(update)

    line = cluster.board.add("breaking", cluster.ports["edge0"])
    line.breaks_after = 1_200_000
    endpoint = replace(
        file.endpoints[cluster.identities["edge0"].address], url=f"https://127.0.0.1:{line.port}"
    )
    with dialling(cluster, "client0", tmp_path, **dead | {"edge0": endpoint}) as link:
        second = Client(identity, cluster.contract, link, uploads_on_disk(tmp_path))
        second.fetch_model()
        assert second.submit(np.ones_like(update)).manifest == first.upload.manifest
    assert len(cluster.wait(lambda status: status.commits).cohort) == 6
    assert wrongs(cluster) == []
