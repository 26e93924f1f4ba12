"""Writes and reads safetensors files without copying their tensors.

The library builds a file in memory or on disk. A frozen base may fill most of the memory, and must
be hashed as a file without becoming one.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from mmap import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.sharing.blobs import Blob, pieces

Tensors = Mapping[str, NDArray[Any]]

_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}
_INTEGERS = {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}
_DTYPES: dict[str, Any] = _FLOATS | _INTEGERS | {"BOOL": "?"}
_CODES = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}
METADATA = "__metadata__"


def bfloat16() -> np.dtype[Any]:
    """Returns numpy's dtype for bfloat16."""
    import ml_dtypes  # takes half a second to import, and few models need it

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(tensor: NDArray[Any]) -> bool:
    return tensor.dtype.name == "bfloat16"


def is_float(tensor: NDArray[Any]) -> bool:
    return tensor.dtype.kind == "f" or is_bfloat16(tensor)


def dtype_of(code: str) -> Any:
    return bfloat16() if code == "BF16" else _DTYPES[code]


def code_of(name: str, tensor: NDArray[Any]) -> str:
    """Returns safetensors' name for a tensor's type. Refuses a type that no model may have."""
    if (code := "BF16" if is_bfloat16(tensor) else _CODES.get(tensor.dtype)) is None:
        raise InputError(f"the model's {name} is {tensor.dtype}: use real numbers")
    return code


def file_of(tensors: Tensors, metadata: Mapping[str, str] | None = None) -> list[Blob]:
    """Returns a file as its header and a view of each tensor. Equal tensors give equal bytes."""
    header: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
    views, start = list[Blob](), 0
    # The widest types come first, so that every tensor is aligned.
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):
        tensor = tensors[name]
        span = [start, start := start + tensor.nbytes]
        header[name] = {"dtype": code_of(name, tensor), "shape": tensor.shape, "data_offsets": span}
        views.append(tensor.ravel().view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":"), sort_keys=True).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *views]


def header_of(data: bytes | mmap) -> Any:
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def views_of(data: mmap) -> Tensors:
    """Returns the tensors of a file that safetensors has found well-formed."""
    body, tensors = memoryview(data)[8 + int.from_bytes(data[:8], "little") :], {}
    for name, entry in header_of(data).items():
        if name != METADATA:
            values = np.frombuffer(body[slice(*entry["data_offsets"])], dtype_of(entry["dtype"]))
            tensors[name] = values.reshape(entry["shape"])
    return tensors


def sha256_of(parts: Iterable[Blob]) -> bytes:
    hasher = hashlib.sha256()
    for part in parts:
        for piece in pieces(part):
            hasher.update(piece)
    return hasher.digest()
