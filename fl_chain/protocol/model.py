"""Converts between a model's bytes, whose hash the chain commits, and the vector that updates move.

Edges use correctly rounded operations only, so that they all get the same bytes.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from math import sqrt
from typing import Annotated, Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, TypeAdapter

from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.protocol.encoding import MAX_DIMENSION, Floats
from fl_chain.protocol.tensor_file import METADATA, code_of, dtype_of, header_of
from fl_chain.protocol.tensor_file import Tensors as Tensors
from fl_chain.protocol.tensor_file import is_bfloat16 as is_bfloat16
from fl_chain.protocol.tensor_file import is_float as is_float

_LARGEST_BFLOAT16 = (2 - 2**-7) * 2.0**127
# Format 2 adds the objective, and may leave out frozen and tied tensors. Any other model is written
# as format 1, and so keeps its hash.
_FORMATS = (1, 2)
# All metadata goes under one key, as safetensors orders several differently in each process.
_METADATA_KEY = "fl_chain"
# Added to each channel's deviation, so that none is zero. About the root of BatchNorm's epsilon.
_LEAST_DEVIATION = 2.0**-8


@dataclass(frozen=True)
class Pin:
    """The SHA-256, in hex, and the length of the file that holds a model's frozen base."""

    hash: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    size: PositiveInt


@dataclass(frozen=True)
class Layout:
    """Records which of a model's float tensors need other treatment than plain weights. It is
    stored in the model's file, and docs/models.md says how each kind travels."""

    # The tensors that never change, and are left out of updates.
    frozen: list[str] = field(default_factory=list)
    # Maps each further name of a tied tensor to its first name.
    ties: dict[str, str] = field(default_factory=dict)
    # Maps the name of each running variance to that of its running mean.
    statistics: dict[str, str] = field(default_factory=dict)
    # The length of the weights' last step, which the statistics are scaled to.
    pace: float = 2.0**-4
    # The loss that the federation trains by, and how its outputs are read. Edges only pass it on.
    objective: dict[str, bool | int | str | None] | None = None
    # Pins the frozen tensors, if they are not in the model's file.
    base: Pin | None = None

    @staticmethod
    def stored_in(metadata: Mapping[str, str]) -> "Layout":
        """Reads the layout from the metadata of a model's file."""
        try:
            stored = json.loads(metadata[_METADATA_KEY])
            if (version := stored.pop("format")) in _FORMATS:
                return _LAYOUT.validate_python(stored)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(_NOT_OURS) from None
        raise InputError(f"the model has format {version}: upgrade fl-chain")

    def leaves_out(self, tensors: Tensors) -> set[str]:
        """Names the frozen and tied tensors that a file with these `tensors` does not hold."""
        return {*self.frozen, *self.ties} - tensors.keys()


_LAYOUT = TypeAdapter(Layout)
_NOT_OURS = "the file is not a model that fl-chain saved"


def thawed(name: str) -> UnusableUpdate:
    return UnusableUpdate(f"training changed {name}, which the first model has frozen")


class Model:
    """A model as the bytes of a safetensors file, with their hash.

    Its float tensors, in the order of their names, make up the vector that updates move. Frozen
    tensors and the further names of tied ones are left out. Tensors of other types never change.

    A file that `is_partial` holds neither frozen tensors nor further names: see `WholeModel`.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.hash = hashlib.sha256(data).digest()

    @classmethod
    def of(cls, tensors: Tensors, layout: Layout | None = None) -> "Model":
        """Packs tensors into a model, or raises `InputError` if they cannot be trained or sent."""
        for name, tensor in tensors.items():
            code_of(name, tensor)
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
                name: np.frombuffer(entry["data"], dtype_of(entry["dtype"])).reshape(entry["shape"])
                for name, entry in entries
            }
        except (safetensors.SafetensorError, KeyError):
            raise InputError(_NOT_OURS) from None

    @cached_property
    def layout(self) -> Layout:
        try:
            metadata = header_of(self.data)[METADATA]
        except (ValueError, LookupError, TypeError):
            raise InputError(_NOT_OURS) from None
        return Layout.stored_in(metadata)

    @property
    def is_partial(self) -> bool:
        """Whether `tensors` lacks any name of the module's `state_dict()`."""
        return bool(self._left_out)

    @cached_property
    def dimension(self) -> int:
        return sum(span.stop - span.start for span in self._spans.values())

    @cached_property
    def vector(self) -> Floats:
        return self._vector(self.tensors)

    def update_to(self, trained: Tensors) -> Floats:
        """Returns the update that would turn this model into `trained`. Raises `UnusableUpdate` if
        the tensors do not match, a frozen one has changed, or training has diverged. A base that
        this model only pins is the caller's to check."""
        if difference := self.differs_from(dict.fromkeys(self._left_out) | dict(trained)):
            raise UnusableUpdate(difference)
        for name in self.layout.frozen:
            held = self.tensors.get(name)
            if held is not None and not np.array_equal(trained[name], held, equal_nan=True):
                raise thawed(name)
        update = self._vector(trained)
        update -= self.vector
        if not np.isfinite(update).all():
            name = next(n for n, span in self._spans.items() if not np.isfinite(update[span]).all())
            raise UnusableUpdate(
                f"training diverged, and {name} is not finite: lower the rate, or check the data"
            )
        return update

    def differs_from(self, tensors: Mapping[str, Any]) -> str | None:
        """Describes how `tensors` differ from this model's in names or shapes; None if they do
        not."""
        for name in sorted(tensors.keys() ^ {*self.tensors, *self._left_out}):
            return f"its model {'has an extra' if name in tensors else 'lacks the'} tensor {name}"
        for name, own in self.tensors.items():
            if (shape := tuple(tensors[name].shape)) != own.shape:
                return f"its model's {name} has shape {shape}, but the federation's {own.shape}"
        return None

    def moved_by(self, update: Floats, paced_by: Floats | None = None) -> "Model":
        """Returns the model after an update. Each running statistic's move is bounded, and each
        value is clipped to the range of its type. Where the update is not the clients' own
        aggregate, `paced_by` is, since their next updates are scaled by it."""
        tensors = dict(self.tensors)
        for name, span in self._spans.items():
            old = tensors[name]
            values = self._unscaled(name, old) + update[span] / self._scales.get(name, 1.0)
            if name in self._scales:
                values = self._bounded(name, values)
            largest = _LARGEST_BFLOAT16 if is_bfloat16(old) else float(np.finfo(old.dtype).max)
            values = values.clip(-largest, largest, out=values)
            # To half precision by way of single, which every platform rounds alike.
            narrowed = values.astype(np.float32) if old.itemsize < 4 else values
            tensors[name] = narrowed.astype(old.dtype, copy=False).reshape(old.shape)
        tensors |= {
            name: tensors[first] for name, first in self.layout.ties.items() if name in tensors
        }
        pace = self._pace_after(update if paced_by is None else paced_by)
        return self._pack(tensors, replace(self.layout, pace=pace))

    @cached_property
    def weight_spans(self) -> dict[str, slice]:
        """Maps each tensor in the vector, but the running statistics, to its slice of it."""
        return {name: span for name, span in self._spans.items() if name not in self._scales}

    @classmethod
    def _pack(cls, tensors: Tensors, layout: Layout) -> "Model":
        fields = {name: value for name, value in asdict(layout).items() if value is not None}
        version = _FORMATS["objective" in fields or bool(layout.leaves_out(tensors))]
        metadata = json.dumps({"format": version, **fields}, sort_keys=True)
        # safetensors writes an array's memory as it lies, whatever the strides.
        dense = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        return cls(safetensors.numpy.save(dense, metadata={_METADATA_KEY: metadata}))

    @cached_property
    def _left_out(self) -> set[str]:
        """Names the tensors that the file does not hold. Refuses one that the hash would not
        settle: any that is neither held, pinned nor tied to such a one, or is two of those."""
        layout, held = self.layout, self.tensors.keys()
        if not (names := layout.leaves_out(self.tensors)):
            return names
        pinned = set(layout.frozen) if layout.base else set()
        settled = {*pinned, *layout.ties}
        if (
            names != settled
            or pinned & layout.ties.keys()
            or not set(layout.ties.values()) <= held | pinned
        ):
            raise InputError("the model must hold, pin or tie each of its tensors, and only once")
        return names

    @cached_property
    def _spans(self) -> dict[str, slice]:
        """Maps the name of each tensor in the vector to its slice of the vector."""
        left_out = {*self.layout.frozen, *self.layout.ties}
        spans, start = {}, 0
        for name in sorted(self.tensors.keys() - left_out):
            if is_float(tensor := self.tensors[name]):
                spans[name] = slice(start, start := start + tensor.size)
        return spans

    @cached_property
    def _widths(self) -> dict[str, Floats]:
        """Returns the unit of each running statistic: about its channel's deviation."""
        widths = {}
        for variance, mean in self.layout.statistics.items():
            deviations = self._unscaled(variance, self.tensors[variance])
            typical = (deviations + np.median(deviations)) / 2
            widths[variance] = widths[mean] = typical + _LEAST_DEVIATION
        return widths

    @cached_property
    def _scales(self) -> dict[str, Floats]:
        """Returns the factors that scale each running statistic into the vector.

        If all statistics move by their channels' deviations, that counts as much as the weights'
        last step. So they neither swamp the weights, nor can a poisoner move them unseen.
        """
        count = 2 * sum(self.tensors[name].size for name in self.layout.statistics)
        return {name: self.layout.pace / sqrt(count) / w for name, w in self._widths.items()}

    def _bounded(self, name: str, wanted: Floats) -> Floats:
        """Returns a running mean or variance, given the means or deviations that an update wants.

        A deviation near zero blows its channel up, so it may at most halve. The other bounds grow
        with the statistic, as one that settles never moves further than it has come.
        """
        old, width = self._unscaled(name, self.tensors[name]), self._widths[name]
        # A first model, known by its pace, has statistics that say nothing of the data yet.
        is_first = self.layout.pace == Layout.pace
        if name not in self.layout.statistics:
            reach = np.abs(old) + width / 2
            return wanted if is_first else wanted.clip(old - reach, old + reach)
        # Mirrored: if an overshoot were dropped or clipped, a poisoner would not need to aim.
        wanted = np.where(wanted != 0, np.abs(wanted), old)
        return np.square(wanted if is_first else wanted.clip(old / 2, 2 * np.maximum(old, width)))

    def _pace_after(self, update: Floats) -> float:
        """Returns the next `Layout.pace`: the length of the weights' part of `update`. A model
        without running statistics or without weights keeps its pace."""
        parts = [update[span] for span in self.weight_spans.values()]
        if not self._scales or not parts:
            return self.layout.pace
        weights = np.concatenate(parts)
        unit = float(np.abs(weights).max()) / 2**15
        if not 0 < unit < np.inf:
            return self.layout.pace
        integers = np.rint(weights / unit).astype(np.int64)  # whose sum is exact in any order
        return sqrt(int(integers @ integers)) * unit

    def _unscaled(self, name: str, tensor: NDArray[Any]) -> Floats:
        """Flattens a tensor to float64, and turns a running variance into a deviation."""
        values = tensor.ravel().astype(np.float64)
        with np.errstate(invalid="ignore"):
            return np.sqrt(values) if name in self.layout.statistics else values

    def _vector(self, tensors: Tensors) -> Floats:
        vector = np.empty(self.dimension)
        for name, span in self._spans.items():
            if name in self._scales:
                vector[span] = self._unscaled(name, tensors[name]) * self._scales[name]
            else:
                vector[span] = tensors[name].ravel()
        return vector
