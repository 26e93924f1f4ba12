"""What parties wait for on each kind of chain, when the federation's file does not say."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import tomlkit

from fl_chain import LocalFederation
from fl_chain.chain import development
from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.anvil import run_anvil
from fl_chain.chain.finality import Finality
from fl_chain.chain.node import RpcError, to_hex
from fl_chain.chain.releases import runtime_codes
from fl_chain.chain.state import Phase
from fl_chain.deployment import chain_driver, owner
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.deployment.keys import PASSPHRASE_VARIABLE
from fl_chain.deployment.party import Party
from fl_chain.errors import ChainError, InputError
from tests.deployment.cluster import Cluster

# Anvil finalizes a block two epochs later.
LAG = 8
PUBLIC = ("--chain-id", "4242", "--slots-in-an-epoch", str(LAG // 2))
CLIQUE = {"difficulty": "0x2"}
QBFT = {
    "difficulty": "0x1",
    "mixHash": "0x63746963616c2062797a616e74696e65206661756c7420746f6c6572616e6365",
}


def error(code, message):
    return {"error": {"code": code, "message": message}}


GETH, BESU = error(-32000, "finalized block not found"), error(-39001, "Unknown block")


@contextmanager
def imitating(node, header, finalized):
    """Serves `node` with these fields in its headers, and this reply for the `finalized` block."""

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                reply = {"result": node.request(call["method"], *call["params"])}
            except RpcError as refusal:
                reply = error(refusal.code, str(refusal))
            if call["method"] == "eth_getBlockByNumber":
                is_tag = call["params"][0] == "finalized"
                reply = finalized if is_tag else {"result": reply["result"] | header}
            self.send_response(200 if reply else 503)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode() if reply else b"Service Unavailable")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("finality"), anvil_options=PUBLIC) as cluster:
        yield cluster


@pytest.fixture
def party(chain, tmp_path, monkeypatch):
    """Gives the owner of the test's own copy of the file, after adding these settings to that."""
    monkeypatch.setenv(PASSPHRASE_VARIABLE, "test")
    path = tmp_path / "federation.toml"
    path.write_text(chain.path.read_text())

    def party(rpc=None, **settings):
        path.write_text(tomlkit.dumps(tomlkit.parse(path.read_text()).unwrap() | settings))
        return Party(FederationFile.load(path), rpc, key=chain.folder / "owner.json")

    return party


def test_a_local_chain_and_a_bft_chain_are_final_at_once_and_others_when_they_say(chain, party):
    assert party().finality == Finality("finalized")
    with imitating(chain.node, QBFT, BESU) as url:
        assert party(url).finality == Finality(0)
    with run_anvil() as anvil:
        assert party(anvil.url).finality == Finality(0)
        assert party(anvil.url, confirmations=3).finality == Finality(3)


@pytest.mark.parametrize("reply", [GETH, BESU, {"result": None}, error(-32602, "invalid argument")])
def test_deploy_asks_for_a_depth_on_a_chain_with_no_finalized_block(chain, party, reply):
    head = chain.node.request("eth_blockNumber")
    with imitating(chain.node, CLIQUE, reply) as url:
        with pytest.raises(InputError, match=r"set `confirmations` in .* to the number of blocks"):
            owner.deploy(party(url))
        assert party(url, confirmations=12).finality == Finality(12)
    assert chain.node.request("eth_blockNumber") == head


@pytest.mark.parametrize(
    ("header", "reply"),
    [
        (CLIQUE, error(-32005, "limit exceeded")),
        (CLIQUE, error(-32000, "upstream timed out")),
        (CLIQUE, None),
        ({}, GETH),  # under proof of stake, before the consensus client has spoken
    ],
)
def test_an_outage_is_not_taken_for_a_chain_with_no_finalized_block(chain, party, header, reply):
    with imitating(chain.node, header, reply) as url:
        waiting = party(url)
        with pytest.raises(ChainError):
            _ = waiting.finality
    waiting.node = chain.node
    assert waiting.finality == Finality("finalized")


def test_only_a_federation_of_version_1_goes_on_with_no_depth(chain, party, caplog):
    def deployed(code):
        address = "0x" + "12" * 20
        chain.node.request("anvil_setCode", address, to_hex(code))
        return {"rpc": chain.anvil.url, "contract": address}

    with imitating(chain.node, CLIQUE, GETH) as url:
        present = deployed(runtime_codes(Artifact("Federation"))[0])
        with pytest.raises(InputError, match="has no finalized block"):
            _ = party(url, chain=present).finality
        released = deployed(runtime_codes(Artifact("Federation", SHIPPED / "v1"))[0])
        assert party(url, chain=released).finality == Finality(0)
    assert "may reorganise" in caplog.text
    assert party().finality == Finality("finalized")


def test_deploy_warns_of_a_deadline_that_finality_would_use_up(chain, party, caplog):
    chain.node.request("anvil_mine", hex(2 * LAG), hex(100))
    owner.deploy(party(deadlines={"upload": 900, "resolve": 10**5}))
    assert "deadlines.upload is 900 s, but a block now takes 8" in caplog.text
    assert "deadlines.resolve" not in caplog.text

    deployed = party()
    assert json.loads(deployed.contract.registry.settings())["confirmations"] == 0
    assert deployed.contract.confirmed(deployed.contract.status(), deployed.finality) is None


def test_a_reorganisation_after_the_weights_gives_no_second_sum(chain, party, rng):
    updates, finality = list(1 + rng.standard_normal((8, 50))), party().finality

    def play(federation):
        """Lets the edges do all that they can, and gives the hashes of the sums that they open."""
        while any([edge.step() for edge in federation.edges for _ in range(3)]):  # noqa: C419
            pass
        return {edge.state.opening.weights_hash for edge in federation.edges if edge.state.opening}

    with LocalFederation(8, rule="mean", rpc=chain.anvil.url) as federation:
        node, contract = federation.node, federation.contract
        federation.begin(updates)
        federation.step()
        fork = node.request("evm_snapshot")
        while federation.step() != Phase.OPENING:
            pass
        for edge in federation.edges:
            edge.finality = finality
        development.mine(node, LAG - 1)
        assert play(federation) == set()

        node.request("evm_revert", fork)
        for edge in federation.edges:
            if contract.status().phase == Phase.ATTESTING:
                contract.attest(edge.identity, contract.status(), range(1, 8))
        development.mine(node, LAG)
        assert play(federation) == set()
        development.mine(node, LAG)
        assert len(play(federation)) == 1
        assert (contract.status().commits, len(contract.status().cohort)) == (1, 7)


@pytest.mark.parametrize("age", [0, 130])
def test_on_demand_one_quiet_spell_brings_all_the_blocks_that_finality_needs(age, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(chain_driver, "time", clock)
    with (
        run_anvil("--chain-id", "4242", "--slots-in-an-epoch", "8") as anvil,
        LocalFederation(3, rpc=anvil.url) as federation,
    ):
        development.mine(federation.node, age)
        federation.begin([[1.0, 2.0]] * 3)
        edge, opened = federation.edges[0], federation.contract.status().opened_block
        edge.finality, driver = Finality("finalized"), chain_driver.ChainDriver(edge)

        def forces():
            edge.state.refresh()
            return driver.force_block()

        assert not forces()
        clock.now += 60
        while forces():
            pass
        assert federation.contract.status().block == opened + 16


@pytest.mark.slow
def test_deployed_parties_wait_for_the_finalized_block_by_default(tmp_path):
    deadlines = {"upload": 600, "relay": 2, "resolve": 600}
    with Cluster(tmp_path, anvil_options=PUBLIC, rounds=1, deadlines=deadlines) as cluster:
        cluster.deploy().start_all()
        assert [cluster.finish(name) for name in cluster.clients] == [0] * 6
        contract, head = cluster.contract, cluster.contract.status().block
        statuses = list(map(contract.status, range(contract.status().opened_block, head + 1)))
    waits = {
        "to upload": [s for s in statuses if not s.recorded],
        "to post": [s for s in statuses if s.phase == Phase.RESOLVING and not s.posted],
        "to open": [s for s in statuses if s.phase == Phase.OPENING and not s.voted],
        "to leave": [s for s in statuses if s.phase == Phase.COMMITTED],
    }
    assert [step for step, blocks in waits.items() if len(blocks) <= LAG] == []
