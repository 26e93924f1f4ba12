import copy

import brownie
import numpy as np
import pytest
from brownie.exceptions import decode_typed_error
from web3.middleware import Web3Middleware

from tests.contracts.table import Reverted, Table


class CarefulSender(Web3Middleware):
    """Tries each transaction as a call first, as wallets do: to explain a mined revert, brownie
    asks for a trace, which takes Ganache minutes. Then waits for the receipt: Anvil shows the new
    nonce a moment earlier, and brownie, looking in between, would call the transaction dropped."""

    def wrap_make_request(self, make_request):
        def send(method, params):
            if method != "eth_sendTransaction":
                return make_request(method, params)
            call = {key: params[0][key] for key in ("from", "to", "data") if key in params[0]}
            trial = self._w3.provider.make_request("eth_call", [call, "latest"])
            if "error" in trial:
                raise Reverted(decode_typed_error(trial["error"]["data"]))
            response = make_request(method, params)
            self._w3.eth.wait_for_transaction_receipt(response["result"], poll_latency=0.005)
            return response

        return send


@pytest.fixture(scope="package", autouse=True)
def _send_carefully():
    brownie.web3.middleware_onion.add(CarefulSender)
    yield
    brownie.web3.middleware_onion.remove(CarefulSender)


@pytest.fixture(scope="module")
def deployed(request):
    """Once for a module, as deploying takes longer than most tests. A module may set `TABLE`."""
    table = getattr(request.module, "TABLE", Table)(np.random.default_rng(0), brownie.MultiKrum)
    brownie.chain.snapshot()
    return table


@pytest.fixture
def table(deployed, rng):
    """Six clients with f = 1, and five edges with t = e = 1."""
    brownie.chain.revert()
    table = copy.copy(deployed)
    table.start(rng)
    return table
