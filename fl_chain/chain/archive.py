"""A run's chain as a file of its signed transactions, which any Anvil can replay.

Unlike a node's own dump, this needs nothing of the node that made it, and grows by appending.
"""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from fl_chain.chain import development
from fl_chain.chain.anvil import run_anvil
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.node import Node, RpcError, from_hex, to_hex
from fl_chain.errors import InputError
from fl_chain.files import flush
from fl_chain.protocol.parameters import Address

FILE_NAME = "chain.jsonl"
_FORMAT = 1

_Hex = Annotated[str, Field(pattern="^0x([0-9a-fA-F]{2})*$")]
_Address = Annotated[str, Field(pattern="^0x[0-9a-fA-F]{40}$")]
_Word = Annotated[str, Field(pattern="^0x[0-9a-f]{64}$")]
_Count = Annotated[int, Field(ge=0, lt=2**37)]


class _Header(TypedDict):
    chain_id: int
    hardfork: Literal["osaka", "shanghai"]
    contract: _Address


class _Log(TypedDict):
    address: _Address
    topics: Annotated[list[_Word], Field(min_length=1)]
    data: _Hex


_Entry = TypedDict(
    "_Entry",
    {
        "hash": _Word,
        "from": _Address,
        "to": _Address | None,
        "created": _Address | None,
        "block": _Count,
        "timestamp": _Count,
        "gas": _Count,
        "succeeded": bool,
        "logs": list[_Log],
        "raw": _Hex,
    },
)


class Archive:
    """Writes a run's chain to its folder: a header line, then a line for each transaction sent
    through `contract.node`. For a resumed run, `kept` counts those that the file has already."""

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
        """Appends the transactions sent since the last call, and returns how many the file has."""
        lines = []
        for transaction in self._node.sent[self._saved :]:
            entry = entry_of(self._node, transaction.receipt) | {"raw": to_hex(transaction.raw)}
            lines.append(json.dumps(entry) + "\n")
        with self._path.open("a", encoding="utf-8") as file:
            file.write("".join(lines))
            flush(file)
        self._saved += len(lines)
        return self._kept + self._saved


def cut_chain(folder: Path, transactions: int) -> None:
    """Cuts a run folder's chain back to its first `transactions`, for a run that resumes."""
    with (folder / FILE_NAME).open("r+b") as file:
        lines = list(islice(file, 1 + transactions))
        if len(lines) <= transactions or not lines[-1].endswith(b"\n"):
            raise InputError(f"{file.name} lacks transactions that the run's summary counts")
        file.truncate(sum(map(len, lines)))


def entry_of(node: Node, receipt: dict[str, Any]) -> dict[str, Any]:
    """The archive's entry for a mined transaction, without its signed bytes."""
    block = node.request("eth_getBlockByNumber", receipt["blockNumber"], False)
    return {
        "hash": receipt["transactionHash"],
        "from": receipt["from"],
        "to": receipt["to"],
        "created": receipt["contractAddress"],
        "block": int(block["number"], 16),
        "timestamp": int(block["timestamp"], 16),
        "gas": int(receipt["gasUsed"], 16),
        "succeeded": int(receipt["status"], 16) == 1,
        "logs": _logs(receipt),
    }


def read_archive(folder: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Reads and validates a run folder's chain, and returns its header and its transactions."""
    path = folder / FILE_NAME
    try:
        with path.open("rb") as file:
            # A run that was killed may have left its last line unfinished.
            lines = (line for line in file if line.endswith(b"\n"))
            header = json.loads(next(lines, b""))
            if header["format"] != _FORMAT:
                raise InputError(f"its format is {header['format']}, so upgrade fl-chain")
            TypeAdapter(_Header).validate_python(header, strict=True)
            first, *rest = map(TypeAdapter[Any](_Entry).validate_json, lines)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise InputError(f"{path} is damaged at {error['loc']}: {error['msg']}") from None
    except FileNotFoundError:
        raise InputError(
            f"{folder} has no {FILE_NAME}: is it the folder of a private run?"
        ) from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {path} as a run's chain: {error}") from error
    return header, [first, *rest]


@contextmanager
def restore_chain(folder: str | Path, port: int = 0) -> Iterator[FederationContract]:
    """Replays a run folder's chain on a private Anvil, and yields its contract. With a `port`, web
    pages may reach it."""
    path, (header, entries) = Path(folder, FILE_NAME), read_archive(Path(folder))
    first = entries[0]
    options = ["--chain-id", str(header["chain_id"]), "--hardfork", str(header["hardfork"])]
    options += ["--number", str(first["block"] - 1), "--timestamp", str(first["timestamp"])]
    with (
        run_anvil(*options, "--base-fee", "0", port=port) as anvil,
        closing(Node(anvil.url)) as node,
    ):
        height = first["block"] - 1
        for line, entry in enumerate(entries, 2):
            try:
                _replay(node, entry, height)
            except (RpcError, ValueError, LookupError) as error:
                raise InputError(f"line {line} of {path} does not replay: {error}") from error
            height = max(height + 1, entry["block"])
        yield FederationContract(node, Address(from_hex(header["contract"])))


def _replay(node: Node, entry: dict[str, Any], height: int) -> None:
    """Mines an entry in its original block and at its original time, and checks the outcome."""
    development.fund(node, Address(from_hex(entry["from"])))
    for _ in range(height + 1, entry["block"]):
        node.request("evm_mine", entry["timestamp"])
    node.request("evm_setNextBlockTimestamp", entry["timestamp"])
    transaction = node.send_raw(from_hex(entry["raw"]))
    found = (transaction.hash, transaction.succeeded, _logs(transaction.receipt))
    if found != (entry["hash"], entry["succeeded"], entry["logs"]):
        raise ValueError("the transaction or its events were changed")


def _logs(receipt: dict[str, Any]) -> list[dict[str, Any]]:
    return [{key: log[key] for key in ("address", "topics", "data")} for log in receipt["logs"]]
