"""Builds and reads flwr's records and messages, wherever its releases keep the means."""

from contextlib import suppress
from typing import Any

from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.common import serde
from flwr.proto import recorddict_pb2
from google.protobuf.message import DecodeError

from fl_chain.learning.flower.arrays import Arrays

try:
    from flwr.compat.common import recorddict_compat
except ImportError:
    from flwr.common import recorddict_compat

# Converts between messages' contents and the arguments of `fit` and `evaluate`.
compat: Any = recorddict_compat

# Flower's runtime sets these, and newer releases make no message without them.
with suppress(ImportError):
    from flwr.supercore.task_identity import TaskIdentity

    for _name in ("run_id", "task_id", "node_id"):
        try:
            getattr(TaskIdentity, _name)
        except RuntimeError:
            setattr(TaskIdentity, _name, 0)


def record_of(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({key: Array(array) for key, array in arrays.items()})


def arrays_in(record: ArrayRecord) -> Arrays:
    return {key: array.numpy() for key, array in record.items()}


def message_to(node: int, kind: str, number: int, content: RecordDict) -> Message:
    return Message(content, node, kind, group_id=str(number))


def bytes_of(state: RecordDict) -> bytes:
    return bytes(serde.recorddict_to_proto(state).SerializeToString(deterministic=True))


def state_from(data: bytes) -> RecordDict | None:
    """Reads what `bytes_of` wrote. None if it is damaged."""
    try:
        return serde.recorddict_from_proto(recorddict_pb2.RecordDict.FromString(data))
    except DecodeError:
        return None
