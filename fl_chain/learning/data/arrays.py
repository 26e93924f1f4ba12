"""Reads examples from NumPy's `.npz` files, without ever unpickling."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.learning.data.memory import check_fits

Pair = tuple[NDArray[Any], NDArray[Any]]

_INPUTS = {"x", "images", "inputs", "features", "data", "arr0"}
_TARGETS = {"y", "labels", "label", "targets", "target", "arr1"}


def read_npz(path: Path, notes: list[str]) -> tuple[Pair, Pair | None]:
    """Reads the training inputs and targets, and the test ones if the file has them."""
    with _opened(path) as arrays:
        part = "train" if _named(arrays, "train", _INPUTS | _TARGETS) else ""
        train = _pair(path, arrays, part)
        if train is None:
            raise InputError(
                f"{path} has {', '.join(arrays) or 'no arrays'}: name them x and y, or "
                "x_train, y_train, x_test and y_test"
            )
        used = [name for p in (part, "test") for name in _named(arrays, p, _INPUTS | _TARGETS)]
        if others := [name for name in arrays if name not in used]:
            notes.append(f"{path}: left out {', '.join(others)}")
        return train, _pair(path, arrays, "test")


def read_npz_inputs(path: Path, notes: list[str]) -> NDArray[Any]:
    """Reads the inputs to predict for: the file's only array, else `x`, else `x_test`."""
    with _opened(path) as arrays:
        names = list(arrays)
        if len(names) != 1:
            names = _named(arrays, "", _INPUTS) or _named(arrays, "test", _INPUTS)
        if len(names) != 1:
            raise InputError(f"{path} has {', '.join(arrays) or 'no arrays'}: name the inputs x")
        if others := [name for name in arrays if name not in names]:
            notes.append(f"{path}: read {names[0]}, and left out {', '.join(others)}")
        inputs = _array(path, arrays, names[0])
    if inputs.dtype.kind not in "fiub":
        raise InputError(f"{path} must hold real numbers, not {inputs.dtype}")
    return inputs[:, None] if inputs.ndim == 1 else inputs


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a zip archive, as numpy.savez writes")
        with np.load(path, allow_pickle=False) as arrays:
            yield arrays
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib and numpy's parser each have several kinds
        raise InputError(f"cannot read {path}: {error}") from None


def as_inputs(array: NDArray[Any], name: str) -> NDArray[Any]:
    """Converts an array of examples to a model's inputs, as float32 or int64.

    Examples that are bytes with two or three axes count as images: they are scaled to run from 0 to
    1, with channels first. `name` says where the array is from, in errors.
    """
    check_fits(array.nbytes + 4 * array.size, name)
    if array.dtype == np.uint8 and array.ndim in (3, 4):
        if array.ndim == 3:
            array = array[:, None]
        elif array.shape[3] <= 4 < array.shape[1]:
            array = np.moveaxis(array, 3, 1)
        return np.asarray(np.divide(array, 255, dtype=np.float32, order="C"))
    with np.errstate(over="ignore"):
        array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32)
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(array))[0][0]
        raise InputError(
            f"input {row} of {name} holds NaN, infinity or a number too large for 32 bits: mend "
            "it, or use a table"
        )
    return array


def _pair(path: Path, arrays: Any, part: str) -> Pair | None:
    """Finds the inputs and targets of `part` ("train", "test" or "") by their usual names. Returns
    None if the file has neither."""
    found = [_named(arrays, part, role) for role in (_INPUTS, _TARGETS)]
    if found == [[], []]:
        return None
    if list(map(len, found)) != [1, 1]:
        named = ", ".join(found[0] + found[1])
        raise InputError(f"{path} has {named}, but needs one array of inputs and one of targets")
    inputs, targets = (_array(path, arrays, names[0]) for names in found)
    if len(inputs) != len(targets):
        raise InputError(f"{path} has {len(inputs)} inputs but {len(targets)} targets")
    if inputs.dtype.kind not in "fiub" or targets.dtype.kind not in "fiubUS":
        raise InputError(f"{path} must hold real numbers, not {inputs.dtype} and {targets.dtype}")
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    return inputs, targets[:, 0] if targets.shape[1:] == (1,) else targets


def _named(arrays: Any, part: str, role: set[str]) -> list[str]:
    keys = {name: re.sub(r"[\W_]", "", name.lower()) for name in arrays}
    return [name for name, key in keys.items() if part in key and key.replace(part, "") in role]


def _array(path: Path, arrays: Any, name: str) -> NDArray[Any]:
    check_fits(2 * arrays.zip.getinfo(f"{name}.npy").file_size, f"{name} of {path}")
    try:
        return np.atleast_1d(arrays[name])
    except ValueError:
        with arrays.zip.open(f"{name}.npy") as member:
            if b"'|O'" not in member.readline():  # the header, which names the type
                raise
    raise InputError(
        f"cannot read {path}: it holds Python objects, which are never unpickled: save numbers or "
        "plain text"
    )
