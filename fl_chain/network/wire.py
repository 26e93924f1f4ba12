"""Encodes requests and answers. A request is a name, a small head and perhaps a large payload."""

from dataclasses import astuple, fields, replace
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from fl_chain.errors import Refusal
from fl_chain.node import transport as requests
from fl_chain.node.transport import Request
from fl_chain.protocol.messages import MAX_HEAD_BYTES, Receipt, Upload
from fl_chain.protocol.parameters import BEFORE_TALLIES
from fl_chain.sharing.blobs import Blob

KINDS: dict[str, Any] = {
    "get-model": requests.GetModel,
    "put-model": requests.PutModel,
    "get-base": requests.GetBase,
    "put-base": requests.PutBase,
    "submit": requests.Submit,
    "offer": requests.Offer,
    "relay": requests.Relay,
    "get-upload": requests.GetUpload,
    "get-seeds": requests.GetSeeds,
    "get-memory": requests.GetMemory,
    "get-viewing-key": requests.GetViewingKey,
    "get-share-of-sum": requests.GetShareOfSum,
    "get-totals": requests.GetTotals,
}
SMALL_BYTES = 2**16
# A rule's memory, or a viewing key, which includes one.
MAX_SECRET_BYTES = 2**24
# An answer in a tally, or what is opened of their sum.
_MAX_TALLY_BYTES = 2**24
# An answer with this header is a `FinalRefusal`.
FINAL_HEADER = "Fl-Chain-Final"
_NAMES = {kind: name for name, kind in KINDS.items()}
_HASH_BYTES = 32
_JSON = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")


def body_limit(name: str) -> int:
    """The most bytes that a request's body may have. A payload that fits may follow its head."""
    return MAX_HEAD_BYTES if name in ("put-model", "put-base", "submit", "relay") else SMALL_BYTES


def answer_limit(request: Request[Any], model_bytes: int) -> int:
    """The most bytes that a caller accepts in answer to this request."""
    match request:
        case requests.GetModel():
            return model_bytes + SMALL_BYTES
        case requests.GetBase(_, size):
            return size
        case requests.GetTotals():
            return _MAX_TALLY_BYTES
        case requests.GetUpload(number) | requests.GetShareOfSum(number):
            if number >= BEFORE_TALLIES:
                return _MAX_TALLY_BYTES
            return 4 * model_bytes + MAX_HEAD_BYTES  # a word for each half-precision value
        case requests.GetMemory() | requests.GetViewingKey():
            return MAX_SECRET_BYTES
    return SMALL_BYTES


def encode_request(request: Request[Any]) -> tuple[str, bytes, Blob]:
    """Splits a request into its name, its head and its payload, which may be empty."""
    name = _NAMES[type(request)]
    match request:
        case requests.Submit(upload) | requests.Relay(upload):
            return name, upload.head(), upload.masked_vector
        case requests.PutModel(file_hash, data) | requests.PutBase(file_hash, data):
            return name, file_hash, data
    return name, _adapter(name).dump_json(astuple(request)), b""  # type: ignore[call-overload]


def decode_request(name: str, body: bytes) -> Request[Any]:
    kind = KINDS[name]
    if kind in (requests.PutModel, requests.PutBase):
        values: list[Any] = [body[:_HASH_BYTES], body[_HASH_BYTES:]]
    elif kind in (requests.Submit, requests.Relay):
        values = [Upload.decode(body)]
    else:
        values = _read(name, body)
    request: Request[Any] = kind(*values)
    return request


def with_payload(request: Request[Any], payload: Blob) -> Request[Any]:
    """Completes a request whose payload came separately, as a transfer."""
    if isinstance(request, requests.Submit | requests.Relay):
        return replace(request, upload=replace(request.upload, masked_vector=payload))
    assert isinstance(request, requests.PutModel | requests.PutBase)
    return replace(request, data=payload)


def encode_answer(request: Request[Any], answer: Any) -> list[Blob]:
    match request:
        case requests.Submit() | requests.Relay():
            return [_adapter("receipts").dump_json(list(map(astuple, answer)))]
        case requests.Offer():
            return [_adapter("seats").dump_json(answer)]
        case requests.GetUpload():
            return [answer.head(), answer.masked_vector]
    return [answer or b""]


def decode_answer(request: Request[Any], data: Blob) -> Any:
    match request:
        case requests.Submit() | requests.Relay():
            return [Receipt(*receipt) for receipt in _read("receipts", bytes(data[:]))]
        case requests.Offer():
            return _read("seats", bytes(data[:]))
        case requests.GetUpload():
            return Upload.decode(data)
        case requests.PutModel() | requests.PutBase():
            return None
    return data


def _read(name: str, data: bytes) -> Any:
    try:
        return _adapter(name).validate_json(data, strict=True)
    except ValidationError as invalid:
        raise Refusal(f"the message is malformed: {invalid.errors()[0]['msg']}") from None


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    answers: dict[str, Any] = {"receipts": list[tuple[int, bytes]], "seats": set[int]}
    shape = answers.get(name) or tuple.__class_getitem__(tuple(f.type for f in fields(KINDS[name])))
    return TypeAdapter(shape, config=_JSON)
