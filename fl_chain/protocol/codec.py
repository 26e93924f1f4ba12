"""Turns viewing keys and memories into bytes for a disk or a box, and back, strictly."""

from functools import cache
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from fl_chain.errors import Refusal

Value = TypeVar("Value")

_FORMAT = 1


def dumps(value: object) -> bytes:
    """A dataclass as JSON, after its format's number."""
    return _adapter(type(value)).dump_json((_FORMAT, value))  # type: ignore[arg-type]


def loads(kind: type[Value], data: bytes) -> Value:
    """Raises `Refusal` unless `data` is such a value. The error never quotes it: it is secret."""
    try:
        version, value = _adapter(kind).validate_json(data, strict=True)  # type: ignore[arg-type]
    except ValidationError:
        raise Refusal(f"the {kind.__name__} is malformed") from None
    if version != _FORMAT:
        raise Refusal(f"the {kind.__name__} has format {version}, so upgrade fl-chain")
    found: Value = value
    return found


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")
    return TypeAdapter(tuple[int, kind], config=config)
