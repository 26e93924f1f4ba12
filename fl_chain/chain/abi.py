"""A compiled contract, and its calls, events and errors by name."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import eth_abi.abi as codec
from eth_hash.auto import keccak
from eth_utils.abi import collapse_if_tuple

from fl_chain.chain.node import from_hex
from fl_chain.errors import InputError

SHIPPED = Path(__file__).parent / "artifacts"


@dataclass(frozen=True)
class Event:
    name: str
    args: dict[str, Any]
    transaction: str


class _Entry:
    def __init__(self, abi: dict[str, Any]) -> None:
        self.name: str = abi.get("name", "constructor")
        self.parameters: list[dict[str, Any]] = abi["inputs"]
        self.inputs = [collapse_if_tuple(parameter) for parameter in self.parameters]
        self.outputs = [collapse_if_tuple(parameter) for parameter in abi.get("outputs", [])]
        self.topic = keccak(f"{self.name}({','.join(self.inputs)})".encode())

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return _named(self.parameters, values)


def _named(parameters: list[dict[str, Any]], values: Sequence[Any]) -> dict[str, Any]:
    """Structs become dictionaries too."""
    named = {}
    for parameter, value in zip(parameters, values, strict=True):
        if parameter["type"] == "tuple":
            value = _named(parameter["components"], value)
        elif parameter["type"] == "tuple[]":
            value = [_named(parameter["components"], item) for item in value]
        named[parameter["name"]] = value
    return named


class Artifact:
    """Reads `NAME.json` with the keys `abi` and `bytecode`: our own format, and brownie's."""

    def __init__(self, name: str, folder: Path = SHIPPED) -> None:
        path = folder / f"{name}.json"
        if not path.is_file():
            raise InputError(f"no compiled contract {name} in {folder}: run `brownie compile`")
        compiled = json.loads(path.read_bytes())
        self.abi: list[dict[str, Any]] = compiled["abi"]
        self._bytecode = from_hex(compiled["bytecode"])
        entries = [_Entry(entry) for entry in self.abi if "inputs" in entry]
        self._by_name = {entry.name: entry for entry in entries}
        self._by_selector = {entry.topic[:4]: entry for entry in entries}

    def has(self, name: str) -> bool:
        return name in self._by_name

    def encode_deployment(self, *args: object) -> bytes:
        types = self._by_name["constructor"].inputs if args else []
        return self._bytecode + codec.encode(types, args)

    def encode_call(self, function: str, *args: object) -> bytes:
        entry = self._by_name[function]
        return entry.topic[:4] + codec.encode(entry.inputs, args)

    def decode_result(self, function: str, data: bytes) -> tuple[Any, ...]:
        return codec.decode(self._by_name[function].outputs, data)

    def decode_call(self, data: bytes) -> tuple[str, dict[str, Any]]:
        entry = self._by_selector[data[:4]]
        return entry.name, entry.named(codec.decode(entry.inputs, data[4:]))

    def name_of(self, selector: bytes) -> str | None:
        """Of a function, or by its topic of an event."""
        entry = self._by_selector.get(selector[:4])
        return entry.name if entry else None

    def topic(self, event: str) -> bytes:
        return self._by_name[event].topic

    def decode_log(self, log: dict[str, Any]) -> Event:
        signature, *topics = map(from_hex, log["topics"])
        entry = self._by_selector[signature[:4]]
        # Indexed arguments come first in our events, and all are integers.
        values = [int.from_bytes(topic, "big") for topic in topics]
        values += codec.decode(entry.inputs[len(topics) :], from_hex(log["data"]))
        return Event(entry.name, entry.named(values), log["transactionHash"])

    def describe_revert(self, data: bytes) -> str:
        entry = self._by_selector.get(data[:4])
        if entry is None:
            return f"0x{data.hex()}" if data else "no reason, or out of gas"
        values = codec.decode(entry.inputs, data[4:])
        shown = (f"0x{value.hex()}" if isinstance(value, bytes) else str(value) for value in values)
        return f"{entry.name}({', '.join(shown)})"
