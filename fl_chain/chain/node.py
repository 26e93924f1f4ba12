"""JSON-RPC to one Ethereum node: requests, and signed transactions."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import rlp
import urllib3
from eth_hash.auto import keccak

from fl_chain.errors import ChainError
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import Address

TRANSACTION_GAS_CAP = 2**24  # EIP-7825
_TIMEOUT_SECONDS = 300
_LOG_BLOCKS = 100_000
_EXECUTION_REVERTED = 3  # the error's code, in Ethereum's execution API


class RpcError(ChainError):
    """The node answered with an error; `data` is what a reverting call returned."""

    def __init__(self, method: str, error: dict[str, Any]) -> None:
        super().__init__(f"the node refused {method}: {error.get('message')}")
        self.code, data = error.get("code"), error.get("data")
        data = data.get("result", data.get("data")) if isinstance(data, dict) else data
        has_data = bool(re.fullmatch("0x([0-9a-fA-F]{2})*", str(data)))
        self.data = from_hex(str(data)) if has_data else b""
        self.reverted = has_data or self.code == _EXECUTION_REVERTED


@dataclass(frozen=True)
class Transaction:
    """A mined transaction: its signed bytes, and its receipt as the node gave it."""

    raw: bytes = field(repr=False)
    receipt: dict[str, Any] = field(repr=False)

    @property
    def hash(self) -> str:
        return str(self.receipt["transactionHash"])

    @property
    def gas(self) -> int:
        return int(self.receipt["gasUsed"], 16)

    @property
    def succeeded(self) -> bool:
        return int(self.receipt["status"], 16) == 1


def to_hex(data: bytes) -> str:
    return "0x" + data.hex()


def address_from(text: str) -> Address:
    return Address(from_hex(text))


def created_address(creator: bytes, nonce: int) -> Address:
    """The address of the contract that an account creates with this nonce."""
    return Address(keccak(rlp.encode([bytes(creator), nonce]))[12:])


def from_hex(text: str) -> bytes:
    return bytes.fromhex(text.removeprefix("0x"))


class Node:
    """A connection to one RPC node. Its `send` suits a development chain; `LiveNode` has another.

    It does not use web3: a round makes hundreds of small requests, and web3's layers cost several
    times what the RPC node spends on one. `sent` lists the transactions mined through `send_raw`.
    """

    def __init__(self, url: str, timeout: float = _TIMEOUT_SECONDS) -> None:
        if not url.startswith(("http://", "https://")):
            raise ChainError("the chain's RPC address must start with http:// or https://")
        self.url = url
        self.sent: list[Transaction] = []
        self._pool = urllib3.PoolManager(retries=False, timeout=timeout, maxsize=8)
        self._page = _LOG_BLOCKS
        # urllib3 would drop a user and a password that the address holds.
        self._headers = urllib3.make_headers(
            basic_auth=unquote(urllib3.util.parse_url(url).auth or "") or None
        )

    def close(self) -> None:
        self._pool.clear()

    def request(self, method: str, *params: object) -> Any:
        """Makes one JSON-RPC call. Raises `RpcError` if refused, and `ChainError` if unanswered."""
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            response = self._pool.request("POST", self.url, json=body, headers=self._headers)
            reply = json.loads(response.data)
            if "error" in reply:
                raise RpcError(method, reply["error"])
            return reply["result"]
        except (urllib3.exceptions.HTTPError, ValueError, LookupError, TypeError, AttributeError):
            # The URL's path often holds an API key, so name the host alone.
            host = self.url.split("/")[2].rpartition("@")[2]
            raise ChainError(f"no JSON-RPC answer from {host}: is the chain running?") from None

    def logs(
        self, addresses: Sequence[Address], topics: list[Any], first: int, last: int
    ) -> list[dict[str, Any]]:
        """Fetches these contracts' logs from block `first` to `last`, a page at a time.

        RPC nodes limit the blocks or the results of a query, and each says so in its own words, so
        any refusal halves the page.
        """
        found: list[dict[str, Any]] = []
        while first <= last:
            end = min(first + self._page - 1, last)
            query = {"fromBlock": hex(first), "toBlock": hex(end), "topics": topics}
            try:
                found += self.request(
                    "eth_getLogs", {"address": [*map(to_hex, addresses)], **query}
                )
            except RpcError:
                self._page = (end - first + 1) // 2
                if self._page == 0:
                    self._page = _LOG_BLOCKS
                    raise
            else:
                first = end + 1
        return [log for log in found if not log.get("removed")]

    def first_log(self, address: Address, topics: list[Any], first: int) -> dict[str, Any] | None:
        """A contract's earliest such event from block `first` on. It reads no further than that."""
        head = int(self.request("eth_blockNumber"), 16)
        while first <= head:
            last = min(first + self._page - 1, head)
            if found := self.logs([address], topics, first, last):
                return found[0]
            first = last + 1
        return None

    def code(self, account: Address) -> bytes:
        return from_hex(self.request("eth_getCode", to_hex(account), "latest"))

    def balance(self, account: Address) -> int:
        return int(self.request("eth_getBalance", to_hex(account), "latest"), 16)

    def nonce(self, account: Address, *, pending: bool = False) -> int:
        """Counts an account's mined transactions; with `pending`, those in the pool too."""
        block = "pending" if pending else "latest"
        return int(self.request("eth_getTransactionCount", to_hex(account), block), 16)

    @cached_property
    def chain_id(self) -> int:
        return int(self.request("eth_chainId"), 16)

    @cached_property
    def gas_limit(self) -> int:
        """The most gas that a transaction may have.

        `Node.send` always offers this much: unused gas is free, and an estimate can be overtaken by
        another edge's transaction, as when an attestation turns out to seal the round.
        """
        block = self.request("eth_getBlockByNumber", "latest", False)
        return min(TRANSACTION_GAS_CAP, int(block["gasLimit"], 16))

    def gas_price(self) -> int:
        return int(self.request("eth_gasPrice"), 16)

    def send(self, sender: Identity, to: Address | None, data: bytes) -> Transaction:
        """Signs and sends a transaction, and waits until it is mined. With no `to`, it deploys."""
        fields = {"nonce": self.nonce(sender.address), "gas": self.gas_limit}
        return self.send_raw(self.sign(sender, to, data, **fields, gasPrice=self.gas_price()))

    def sign(self, sender: Identity, to: Address | None, data: bytes, **fields: int) -> bytes:
        from eth_account import Account  # slow to import, and clients never need it

        transaction = {"chainId": self.chain_id, "to": to or b"", "data": data, **fields}
        return bytes(Account.sign_transaction(transaction, sender.signing_secret).raw_transaction)

    def send_raw(self, raw: bytes) -> Transaction:
        receipt = self.wait_for(self.request("eth_sendRawTransaction", to_hex(bytes(raw))))
        self.sent.append(Transaction(bytes(raw), receipt))
        return self.sent[-1]

    def wait_for(self, transaction_hash: str) -> dict[str, Any]:
        deadline, pause = time.monotonic() + _TIMEOUT_SECONDS, 0.001
        while time.monotonic() < deadline:
            time.sleep(pause)
            if receipt := self.request("eth_getTransactionReceipt", transaction_hash):
                return dict(receipt)
            pause = min(2 * pause, 1)
        raise ChainError(f"transaction {transaction_hash} was not mined in {_TIMEOUT_SECONDS} s")
