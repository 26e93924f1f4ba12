"""A run's chain as a file of its signed transactions, which any Anvil can replay.

Unlike a node's own dump, this needs nothing of the node that made it, and grows by appending.
"""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from fl_chain.chain import development
from fl_chain.chain.anvil import run_anvil
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.node import Node, RpcError, from_hex, to_hex
from fl_chain.errors import InputError
from fl_chain.files import flush
from fl_chain.protocol.parameters import Address

FILE_NAME = "chain.jsonl"
_FORMAT = 1


class Archive:
    """A header line, then a line for each transaction that the contract's node has sent. `kept`
    lines are there already, from before that node."""

    def __init__(self, folder: Path, contract: FederationContract, kept: int = 0) -> None:
        self._path, self._node, self._saved = folder / FILE_NAME, contract.node, 0
        self._kept = kept
        if kept:
            return
        block = self._node.request("eth_getBlockByNumber", "latest", False)
        header = {
            "format": _FORMAT,
            "chain_id": self._node.chain_id,
            # A replay needs the same price of calldata, which Prague raised.
            "hardfork": "osaka" if "requestsHash" in block else "shanghai",
            "contract": to_hex(contract.address),
        }
        self._path.write_text(json.dumps(header) + "\n", "utf-8")

    def update(self) -> int:
        """Gives the count of transactions in the file."""
        lines = []
        for transaction in self._node.sent[self._saved :]:
            receipt = transaction.receipt
            block = self._node.request("eth_getBlockByNumber", receipt["blockNumber"], False)
            entry = {
                "hash": transaction.hash,
                "from": receipt["from"],
                "block": int(block["number"], 16),
                "timestamp": int(block["timestamp"], 16),
                "gas": transaction.gas,
                "raw": to_hex(transaction.raw),
                "logs": _logs(receipt),
            }
            lines.append(json.dumps(entry) + "\n")
        with self._path.open("a", encoding="utf-8") as file:
            file.write("".join(lines))
            flush(file)
        self._saved += len(lines)
        return self._kept + self._saved


def cut_chain(folder: Path, transactions: int) -> None:
    """Drops all but the first `transactions`."""
    with (folder / FILE_NAME).open("r+b") as file:
        lines = list(islice(file, 1 + transactions))
        if len(lines) <= transactions or not lines[-1].endswith(b"\n"):
            raise InputError(f"{file.name} lacks transactions that the run's summary counts")
        file.truncate(sum(map(len, lines)))


@contextmanager
def restore_chain(folder: str | Path) -> Iterator[FederationContract]:
    """Replays a run folder's chain on a private Anvil, and yields its contract."""
    path = Path(folder, FILE_NAME)
    try:
        # A run that was killed may have left its last line unfinished.
        header, *entries = map(json.loads, path.read_bytes().rpartition(b"\n")[0].splitlines())
        if header["format"] != _FORMAT:
            raise InputError(f"its format is {header['format']}, so upgrade fl-chain")
        first = entries[0]
        options = ["--chain-id", str(header["chain_id"]), "--hardfork", header["hardfork"]]
        options += ["--number", str(first["block"] - 1), "--timestamp", str(first["timestamp"])]
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"cannot read {path} as a run's chain: {error}") from error

    with run_anvil(*options, "--base-fee", "0") as anvil, closing(Node(anvil.url)) as node:
        height = first["block"] - 1
        for line, entry in enumerate(entries, 2):
            try:
                _replay(node, entry, height)
            except (RpcError, ValueError, LookupError) as error:
                raise InputError(f"line {line} of {path} does not replay: {error}") from error
            height = max(height + 1, entry["block"])
        yield FederationContract(node, Address(from_hex(header["contract"])))


def _replay(node: Node, entry: dict[str, Any], height: int) -> None:
    development.fund(node, Address(from_hex(entry["from"])))
    for _ in range(height + 1, entry["block"]):
        node.request("evm_mine", entry["timestamp"])
    node.request("evm_setNextBlockTimestamp", entry["timestamp"])
    transaction = node.send_raw(from_hex(entry["raw"]))
    if transaction.hash != entry["hash"] or _logs(transaction.receipt) != entry["logs"]:
        raise ValueError("the transaction or its events were changed")


def _logs(receipt: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"topics": log["topics"], "data": log["data"]} for log in receipt["logs"]]
