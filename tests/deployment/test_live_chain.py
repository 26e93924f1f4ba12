"""Transactions and logs on chains that behave as real ones do: an Anvil, bent by a proxy."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fl_chain import LocalFederation
from fl_chain.chain.anvil import run_anvil
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.development import fund
from fl_chain.chain.live import GWEI, LiveNode
from fl_chain.chain.node import Node, RpcError
from fl_chain.errors import ChainError, OutOfEther, Reverted
from fl_chain.protocol.identity import Identity


@contextmanager
def bent(url, bend):
    """`bend(method, params, ask)` gives a result, or raises an `RpcError`."""
    node = Node(url)

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            method, params = call["method"], call["params"]
            try:
                reply = {"result": bend(method, params, lambda: node.request(method, *params))}
            except RpcError as error:
                reply = {"error": {"code": -32005, "message": str(error)}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def chain():
    with run_anvil() as anvil:
        yield Node(anvil.url)


@pytest.fixture
def payer(chain):
    fund(chain, (identity := Identity()).address)
    return identity


def sent(node, sender):
    return node.request("eth_getTransactionByHash", node.send(sender, sender.address, b"").hash)


def pending(chain, other_than=None):
    while not (
        found := [
            t
            for by in chain.request("txpool_content")["pending"].values()
            for t in by.values()
            if t["hash"] != other_than
        ]
    ):
        time.sleep(0.01)
    return found[0]


def test_fees_follow_eip_1559_or_the_legacy_price_under_any_header(chain, payer):
    assert sent(LiveNode(chain.url), payer)["type"] == "0x2"

    def as_clique(method, _, ask):
        if method != "eth_getBlockByNumber":
            return ask()
        return {k: v for k, v in ask().items() if k != "baseFeePerGas"} | {
            "extraData": "0x" + "00" * 97
        }

    with bent(chain.url, as_clique) as url:
        assert sent(LiveNode(url), payer)["type"] == "0x0"


def test_on_a_chain_without_fees_an_account_needs_no_ether():
    with run_anvil("--base-fee", "0", "--disable-min-priority-fee", "--gas-price", "0") as anvil:
        assert sent(LiveNode(anvil.url), Identity())["gasPrice"] == "0x0"


def test_an_empty_account_is_told_what_it_needs(chain):
    with pytest.raises(
        OutOfEther, match=r"0x\w{40} is out of ether: it has 0 ether, .* may cost 0.00"
    ):
        sent(LiveNode(chain.url), Identity())


def test_a_stuck_transaction_is_replaced_and_a_dropped_one_sent_again(chain, payer):
    chain.request("evm_setAutomine", False)
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(sent, LiveNode(chain.url, patience=0.5), payer)
        first = pending(chain)
        second = pending(chain, first["hash"])
        chain.request("anvil_dropTransaction", second["hash"])
        pending(chain, second["hash"])
        chain.request("evm_mine")
    for fee in ("maxFeePerGas", "maxPriorityFeePerGas"):
        assert int(sending.result()[fee], 16) > int(second[fee], 16) > 1.1 * int(first[fee], 16)
    assert chain.nonce(payer.address) == 1


def test_after_a_restart_the_transaction_left_in_the_pool_is_outbid(chain, payer):
    chain.request("evm_setAutomine", False)
    left = chain.sign(payer, payer.address, b"old", nonce=0, gas=50_000, gasPrice=4 * GWEI)
    left = chain.request("eth_sendRawTransaction", "0x" + left.hex())
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(sent, LiveNode(chain.url, patience=5), payer)
        pending(chain, left)
        chain.request("evm_mine")
    assert (sending.result()["nonce"], sending.result()["input"]) == ("0x0", "0x")


def test_no_fee_passes_the_limit(chain, payer):
    chain.request("evm_setAutomine", False)
    with pytest.raises(ChainError, match="not mined at 4 gwei, where --max-fee is 4"):
        sent(LiveNode(chain.url, patience=0.02, max_fee=4 * GWEI), payer)
    assert int(pending(chain)["maxFeePerGas"], 16) <= 4 * GWEI


def test_logs_come_in_pages_and_a_revert_costs_nothing(rng):
    def three_blocks(method, params, ask):
        if (
            method == "eth_getLogs"
            and int(params[0]["toBlock"], 16) - int(params[0]["fromBlock"], 16) > 2
        ):
            raise RpcError(method, {"message": "Requested range exceeds maximum RPC range limit"})
        return ask()

    with LocalFederation(clients=6) as federation:
        result = federation.aggregate(rng.normal(size=(6, 10)))
        address, edge = federation.contract.address, federation.edges[0].identity
        with bent(federation.node.url, three_blocks) as url:
            assert (
                FederationContract(LiveNode(url), address).round_log(1).events == result.log.events
            )
        nonce = federation.node.nonce(edge.address)
        with pytest.raises(Reverted, match=r"refused advance: NothingOverdue\(6\)"):
            FederationContract(LiveNode(federation.node.url), address).advance(edge, 1)
        assert federation.node.nonce(edge.address) == nonce


def test_a_status_that_was_answered_while_a_block_was_mined_is_read_again(rng):
    def early(method, params, ask):
        """The first answer has the newest state, under the number of the block before."""
        answer = ask()
        if method == "eth_call" and not calls:
            calls.append(params)
            start = 2 + 2 * 64
            block = int(answer[start : start + 64], 16)
            return f"{answer[:start]}{block - 1:064x}{answer[start + 64 :]}"
        return answer

    calls = []
    with LocalFederation(clients=3) as federation:
        federation.aggregate(rng.normal(size=(3, 10)))
        with bent(federation.node.url, early) as url:
            status = FederationContract(Node(url), federation.contract.address).status()
        assert (status, len(calls)) == (federation.contract.status(), 1)
