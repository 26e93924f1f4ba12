"""Reads models' files without holding a frozen base in memory, and without torch."""

from mmap import ACCESS_COPY, mmap
from pathlib import Path

import safetensors

from fl_chain.errors import InputError
from fl_chain.files import FileBlob, write_durably
from fl_chain.protocol.base import COMMITTED_KEY, WholeModel, pin_of
from fl_chain.protocol.model import Layout, Model
from fl_chain.protocol.tensor_file import Tensors, sha256_of, views_of
from fl_chain.sharing.blobs import Blob


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Returns a safetensors file's tensors, which are read on demand, and its metadata."""
    try:
        with safetensors.safe_open(path, "numpy") as checked, path.open("rb") as file:
            return views_of(mmap(file.fileno(), 0, access=ACCESS_COPY)), checked.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from None
    except KeyError as code:
        raise InputError(f"{path} has a tensor of type {code}, which no model may have") from None


def keep_base(path: Path, data: Blob) -> Tensors:
    """Stores a base's file, and returns its tensors."""
    write_durably(path, data)
    return read_tensors(path)[0]


def read_model(path: Path) -> Model:
    """Reads a committed model. From a whole model's file it makes a `WholeModel`, once every tensor
    has been found to be the one that the model commits or pins."""
    tensors, metadata = read_tensors(path)
    if COMMITTED_KEY not in metadata:
        return Model(path.read_bytes())
    layout = Layout.stored_in(metadata)
    if not {*layout.frozen, *layout.ties, *layout.ties.values()} <= tensors.keys():
        raise InputError(f"{path} lacks a tensor of its model")
    whole = WholeModel.split(tensors, layout)
    if whole.hash.hex() != metadata[COMMITTED_KEY] or any(
        pin_of({name: tensors[name]}) != pin_of({name: tensors[first]})
        for name, first in layout.ties.items()
    ):
        raise InputError(f"{path} has been changed since its model was committed")
    return whole


def committed_hash(path: Path) -> bytes:
    """Returns the hash by which a chain would know the model in a file, if any does."""
    try:
        if COMMITTED_KEY in read_tensors(path)[1]:
            return read_model(path).hash
    except InputError:
        pass  # then it is a file like any other
    try:
        return sha256_of([FileBlob(path)])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
