"""A model as the bytes that the chain commits to, and as the vector that updates move."""

import hashlib
import json
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.protocol.encoding import MAX_DIMENSION, Floats

Tensors = Mapping[str, NDArray[Any]]

_FORMAT = 1
# One key only: safetensors writes several in an order that differs from process to process.
_METADATA_KEY = "fl_chain"


class Model:
    """A safetensors file. Its float tensors, in the order of their names, make up the vector;
    variances enter as square roots, so no update can make one negative. Other tensors never change.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.hash = hashlib.sha256(data).digest()

    @classmethod
    def of(cls, tensors: Tensors, variances: Collection[str] = ()) -> "Model":
        layout = json.dumps({"format": _FORMAT, "variances": sorted(variances)})
        # safetensors writes an array's memory as it lies, whatever the strides.
        dense = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        model = cls(safetensors.numpy.save(dense, metadata={_METADATA_KEY: layout}))
        if not 0 < model.dimension <= MAX_DIMENSION:
            raise InputError(f"a model needs 1 to 2^32 float values, not {model.dimension}")
        return model

    @cached_property
    def tensors(self) -> Tensors:
        return safetensors.numpy.load(self.data)

    @cached_property
    def dimension(self) -> int:
        return sum(self.tensors[name].size for name in self._moving)

    @cached_property
    def vector(self) -> Floats:
        return self._vector(self.tensors)

    def update_to(self, trained: Tensors) -> Floats:
        """The update that would turn this model into `trained`."""
        return self._vector(trained) - self.vector

    def moved_by(self, update: Floats) -> "Model":
        """Uses correctly rounded operations only, so that every edge gets the same bytes."""
        vector = self.vector + update
        tensors, start = dict(self.tensors), 0
        for name in self._moving:
            old = tensors[name]
            values = vector[start : start + old.size]
            start += old.size
            if name in self._variances:
                values = np.square(np.maximum(values, 0))
            largest = float(np.finfo(old.dtype).max)
            tensors[name] = values.clip(-largest, largest).astype(old.dtype).reshape(old.shape)
        return Model.of(tensors, self._variances)

    @cached_property
    def _moving(self) -> list[str]:
        return sorted(name for name, tensor in self.tensors.items() if tensor.dtype.kind == "f")

    @cached_property
    def _variances(self) -> frozenset[str]:
        header = json.loads(self.data[8 : 8 + int.from_bytes(self.data[:8], "little")])
        layout = json.loads(header["__metadata__"][_METADATA_KEY])
        if layout["format"] != _FORMAT:
            raise InputError(f"the model has format {layout['format']}: upgrade fl-chain")
        return frozenset(layout["variances"])

    def _vector(self, tensors: Tensors) -> Floats:
        parts = [
            np.sqrt(tensors[name], dtype=np.float64) if name in self._variances else tensors[name]
            for name in self._moving
        ]
        return np.concatenate([part.ravel() for part in parts], dtype=np.float64)
