"""Encodes and decodes a compiled contract's calls, events and errors. Structs are dictionaries."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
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
    """A decoded event, with the hash of the transaction that emitted it."""

    name: str
    args: dict[str, Any]
    transaction: str


# A Solidity struct, by the names of its fields.
Struct = Mapping[str, Any]
Parameter = Mapping[str, Any]


class _Entry:
    """One function, event or error of an ABI."""

    def __init__(self, abi: Mapping[str, Any]) -> None:
        self.name: str = abi.get("name", "constructor")
        self.inputs: list[Parameter] = abi["inputs"]
        self.outputs: list[Parameter] = abi.get("outputs", [])
        self.input_types = [collapse_if_tuple(dict(p)) for p in self.inputs]
        self.output_types = [collapse_if_tuple(dict(p)) for p in self.outputs]
        self.topic = keccak(f"{self.name}({','.join(self.input_types)})".encode())

    def encode(self, args: Sequence[Any]) -> bytes:
        values = [_in_order(p, arg) for p, arg in zip(self.inputs, args, strict=True)]
        return codec.encode(self.input_types, values)


def _by_name(parameters: Sequence[Parameter], values: Sequence[Any]) -> dict[str, Any]:
    return {p["name"]: _with_names(p, value) for p, value in zip(parameters, values, strict=True)}


def _with_names(parameter: Parameter, value: Any) -> Any:
    """Turns each struct in a decoded value into a dictionary."""
    if parameter["type"] == "tuple":
        return _by_name(parameter["components"], value)
    if parameter["type"] == "tuple[]":
        return [_by_name(parameter["components"], item) for item in value]
    return value


def _in_order(parameter: Parameter, value: Any) -> Any:
    """Turns each dictionary in an argument into the struct that the encoder takes."""
    if parameter["type"] == "tuple":
        return [_in_order(field, value[field["name"]]) for field in parameter["components"]]
    if parameter["type"] == "tuple[]":
        return [_in_order({**parameter, "type": "tuple"}, item) for item in value]
    return value


class Artifact:
    """A compiled contract, which encodes its calls and decodes its answers.

    It is read from `NAME.json`, with the keys `abi` and `bytecode`, as our build and brownie write.


    It knows the functions, events and errors of `also` too.
    """

    def __init__(self, name: str, folder: Path = SHIPPED, also: "Artifact | None" = None) -> None:
        path = folder / f"{name}.json"
        if not path.is_file():
            raise InputError(f"no compiled contract {name} in {folder}: run `brownie compile`")
        compiled = json.loads(path.read_bytes())
        self.abi: list[dict[str, Any]] = [*(also.abi if also else ()), *compiled["abi"]]
        self.bytecode = from_hex(compiled["bytecode"])
        entries = [_Entry(entry) for entry in self.abi if "inputs" in entry]
        self._by_name = {entry.name: entry for entry in entries}
        self._by_selector = {entry.topic[:4]: entry for entry in entries}

    def has(self, name: str) -> bool:
        return name in self._by_name

    def encode_deployment(self, *args: object) -> bytes:
        return self.bytecode + (self._by_name["constructor"].encode(args) if args else b"")

    def encode_call(self, function: str, *args: object) -> bytes:
        entry = self._by_name[function]
        return entry.topic[:4] + entry.encode(args)

    def decode_result(self, function: str, data: bytes) -> Any:
        """Decodes what a function returned: its one value, or several in a dictionary by name."""
        entry = self._by_name[function]
        values = codec.decode(entry.output_types, data)
        if len(values) == 1:
            return _with_names(entry.outputs[0], values[0])
        return _by_name(entry.outputs, values)

    def decode_call(self, data: bytes) -> tuple[str, dict[str, Any]]:
        entry = self._by_selector[data[:4]]
        return entry.name, _by_name(entry.inputs, codec.decode(entry.input_types, data[4:]))

    def name_of(self, selector: bytes) -> str | None:
        """The name of the function with this selector, or of the event with this topic."""
        entry = self._by_selector.get(selector[:4])
        return entry.name if entry else None

    def topic(self, event: str) -> bytes:
        return self._by_name[event].topic

    def decode_log(self, log: dict[str, Any]) -> Event:
        signature, *topics = map(from_hex, log["topics"])
        entry = self._by_selector[signature[:4]]
        # Indexed arguments come first in our events, and each is one word.
        indexed, others = entry.input_types[: len(topics)], entry.input_types[len(topics) :]
        values = codec.decode(indexed, b"".join(topics)) + codec.decode(
            others, from_hex(log["data"])
        )
        return Event(entry.name, _by_name(entry.inputs, values), log["transactionHash"])

    def describe_revert(self, data: bytes) -> str:
        """Turns a revert's data into text: `Error(arguments)`, or hex if the ABI lacks the
        error."""
        entry = self._by_selector.get(data[:4])
        if entry is None:
            return f"0x{data.hex()}" if data else "no reason, or out of gas"
        values = codec.decode(entry.input_types, data[4:])
        shown = (f"0x{value.hex()}" if isinstance(value, bytes) else str(value) for value in values)
        return f"{entry.name}({', '.join(shown)})"


@cache
def rounds_artifact(folder: Path = SHIPPED) -> Artifact:
    """Knows public and sealed federations of every release, and their rosters' errors."""
    sealed = Artifact("SealedFederation", also=Artifact("Roster"))
    return Artifact("Federation", folder, also=sealed)
