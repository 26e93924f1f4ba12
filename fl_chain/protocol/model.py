"""A model as the bytes that the chain commits to, and as the vector that updates move.

Edges use correctly rounded operations only, so that they all get the same bytes.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from math import sqrt
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.protocol.encoding import MAX_DIMENSION, Floats

Tensors = Mapping[str, NDArray[Any]]

_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}
_INTEGERS = {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}
_DTYPES: dict[str, Any] = _FLOATS | _INTEGERS | {"BOOL": "?"}
_LARGEST_BFLOAT16 = (2 - 2**-7) * 2.0**127
_FORMAT = 1
# One key only: safetensors writes several in an order that differs from process to process.
_METADATA_KEY = "fl_chain"
# About the root of BatchNorm's epsilon: no channel counts as narrower.
_LEAST_DEVIATION = 2.0**-8


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # half a second, which few models need

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(tensor: NDArray[Any]) -> bool:
    return tensor.dtype.name == "bfloat16"


def is_float(tensor: NDArray[Any]) -> bool:
    return tensor.dtype.kind == "f" or is_bfloat16(tensor)


def _dtype(code: str) -> Any:
    return bfloat16() if code == "BF16" else _DTYPES[code]


@dataclass(frozen=True)
class Layout:
    """Which float tensors are more than plain weights. docs/models.md says how each travels."""

    frozen: list[str] = field(default_factory=list)
    # Each further name of a tied tensor, and its first name.
    ties: dict[str, str] = field(default_factory=dict)
    # Each running variance, and its running mean.
    statistics: dict[str, str] = field(default_factory=dict)
    # The length of the weights' last step, which the statistics are scaled to.
    pace: float = 2.0**-4


_LAYOUT = TypeAdapter(Layout)
_NOT_OURS = "the file is not a model that fl-chain saved"


class Model:
    """A safetensors file. Its float tensors, in the order of their names, make up the vector, but
    for frozen ones and the further names of tied ones. Other tensors never change."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.hash = hashlib.sha256(data).digest()

    @classmethod
    def of(cls, tensors: Tensors, layout: Layout | None = None) -> "Model":
        for name, tensor in tensors.items():
            if tensor.dtype not in map(np.dtype, _DTYPES.values()) and not is_bfloat16(tensor):
                raise InputError(f"the model's {name} is {tensor.dtype}: use real numbers")
        model = cls._pack(tensors, layout or Layout())
        if not 0 < model.dimension <= MAX_DIMENSION:
            raise InputError(f"a model needs 1 to 2^32 values to train, not {model.dimension}")
        for name in model._spans:
            if not np.isfinite(tensors[name]).all():
                raise InputError(f"the first model's {name} holds NaN or infinity")
        return model

    @cached_property
    def tensors(self) -> Tensors:
        try:
            entries = safetensors.deserialize(self.data)  # type: ignore[no-untyped-call]
            return {
                name: np.frombuffer(entry["data"], _dtype(entry["dtype"])).reshape(entry["shape"])
                for name, entry in entries
            }
        except (safetensors.SafetensorError, KeyError):
            raise InputError(_NOT_OURS) from None

    @cached_property
    def layout(self) -> Layout:
        try:
            header = json.loads(self.data[8 : 8 + int.from_bytes(self.data[:8], "little")])
            stored = json.loads(header["__metadata__"][_METADATA_KEY])
            if (version := stored.pop("format")) == _FORMAT:
                return _LAYOUT.validate_python(stored)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(_NOT_OURS) from None
        raise InputError(f"the model has format {version}: upgrade fl-chain")

    @cached_property
    def dimension(self) -> int:
        return sum(span.stop - span.start for span in self._spans.values())

    @cached_property
    def vector(self) -> Floats:
        return self._vector(self.tensors)

    def update_to(self, trained: Tensors) -> Floats:
        """The update that would turn this model into `trained`."""
        if difference := self.differs_from(trained):
            raise UnusableUpdate(difference)
        for name in self.layout.frozen:
            if not np.array_equal(trained[name], self.tensors[name], equal_nan=True):
                raise UnusableUpdate(f"training changed {name}, which the first model has frozen")
        update = self._vector(trained)
        update -= self.vector
        if not np.isfinite(update).all():
            name = next(n for n, span in self._spans.items() if not np.isfinite(update[span]).all())
            raise UnusableUpdate(
                f"training diverged, and {name} is not finite: lower the rate, or check the data"
            )
        return update

    def differs_from(self, tensors: Tensors) -> str | None:
        """How another model's names or shapes differ from this one's."""
        for name in sorted(tensors.keys() ^ self.tensors.keys()):
            return f"its model {'has an extra' if name in tensors else 'lacks the'} tensor {name}"
        for name, tensor in tensors.items():
            if tensor.shape != (shape := self.tensors[name].shape):
                return f"its model's {name} has shape {tensor.shape}, but the federation's {shape}"
        return None

    def moved_by(self, update: Floats) -> "Model":
        tensors = dict(self.tensors)
        for name, span in self._spans.items():
            old = tensors[name]
            values = self._natural(name, old) + update[span] / self._scales.get(name, 1.0)
            if name in self.layout.statistics:
                # A step that takes a deviation to zero or below has overshot.
                values = np.where(values > 0, np.square(values), old.ravel().astype(np.float64))
            largest = _LARGEST_BFLOAT16 if is_bfloat16(old) else float(np.finfo(old.dtype).max)
            values = values.clip(-largest, largest, out=values)
            # To half precision by way of single, which every platform rounds alike.
            narrowed = values.astype(np.float32) if old.itemsize < 4 else values
            tensors[name] = narrowed.astype(old.dtype, copy=False).reshape(old.shape)
        tensors |= {name: tensors[first] for name, first in self.layout.ties.items()}
        return self._pack(tensors, replace(self.layout, pace=self._pace_after(update)))

    @classmethod
    def _pack(cls, tensors: Tensors, layout: Layout) -> "Model":
        metadata = json.dumps({"format": _FORMAT, **asdict(layout)}, sort_keys=True)
        # safetensors writes an array's memory as it lies, whatever the strides.
        dense = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        return cls(safetensors.numpy.save(dense, metadata={_METADATA_KEY: metadata}))

    @cached_property
    def _spans(self) -> dict[str, slice]:
        still = {*self.layout.frozen, *self.layout.ties}
        spans, start = {}, 0
        for name in sorted(self.tensors.keys() - still):
            if is_float(tensor := self.tensors[name]):
                spans[name] = slice(start, start := start + tensor.size)
        return spans

    @cached_property
    def _scales(self) -> dict[str, Floats]:
        """If all statistics move by their channels' deviations, that counts as much as the weights'
        last step. So they neither swamp the weights, nor give a poisoner a lever."""
        count = 2 * sum(self.tensors[name].size for name in self.layout.statistics)
        scales = {}
        for variance, mean in self.layout.statistics.items():
            deviations = self._natural(variance, self.tensors[variance])
            widths = (deviations + np.median(deviations)) / 2 + _LEAST_DEVIATION
            scales[variance] = scales[mean] = self.layout.pace / sqrt(count) / widths
        return scales

    def _pace_after(self, update: Floats) -> float:
        parts = [update[span] for name, span in self._spans.items() if name not in self._scales]
        if not self._scales or not parts:
            return self.layout.pace
        weights = np.concatenate(parts)
        unit = float(np.abs(weights).max()) / 2**15
        if not 0 < unit < np.inf:
            return self.layout.pace
        integers = np.rint(weights / unit).astype(np.int64)  # whose sum is exact in any order
        return sqrt(int(integers @ integers)) * unit

    def _natural(self, name: str, tensor: NDArray[Any]) -> Floats:
        values = tensor.ravel().astype(np.float64)
        with np.errstate(invalid="ignore"):
            return np.sqrt(values) if name in self.layout.statistics else values

    def _vector(self, tensors: Tensors) -> Floats:
        vector = np.empty(self.dimension)
        for name, span in self._spans.items():
            if name in self._scales:
                vector[span] = self._natural(name, tensors[name]) * self._scales[name]
            else:
                vector[span] = tensors[name].ravel()
        return vector
