"""Reads the examples to predict for, from a file or from memory."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fl_chain.errors import InputError
from fl_chain.learning.data.options import ReadOptions
from fl_chain.learning.data.schema import Number, Schema
from fl_chain.learning.data.sheet import Sheet, check_distinct
from fl_chain.learning.data.source import Source, read_unlabelled
from fl_chain.learning.data.table import Table

_TRIAL_BATCH = 8


@dataclass(frozen=True)
class Unlabelled:
    """Examples, the `schema` that encodes them, and an id for each under the heading `id_name`.
    `notes` say what reading and encoding left out."""

    source: Source
    schema: Schema | None
    id_name: str
    ids: pa.Array
    notes: list[str]

    @classmethod
    def of(cls, given: Any, schema: Schema | None, options: ReadOptions) -> Self:
        """Reads a file or a folder, or takes a table, an array or a tensor."""
        notes: list[str] = []
        if isinstance(given, str | os.PathLike):
            columns = schema.columns if schema else []
            source = read_unlabelled(Path(given).expanduser(), columns, options, notes)
        elif isinstance(given, Mapping) or hasattr(given, "columns"):
            source = _table(given, options)
        else:
            source = _array(given)
        if len(source) == 0:
            raise InputError(f"{source.name} has no examples")
        if schema is None and source.kind != "arrays":
            raise InputError(
                f"this model has no schema to encode the {source.kind} of {source.name}: give its "
                "inputs as an array or an .npz, or set data.schema"
            )
        if schema and schema.features and source.kind == "arrays":
            raise InputError(
                f"this model takes a table with the columns {', '.join(schema.columns):.200}, but "
                f"{source.name} has no names for its own"
            )
        if schema and isinstance(source.inputs, Table) and (gaps := _gaps(source.inputs, schema)):
            notes.append(f"{source.name} lacks values, so it is predicted without them: {gaps}")
        return cls(source, schema, *_ids(source, given), notes)

    def first(self) -> Tensor:
        """Returns the first few inputs, for a trial of the model."""
        few = self.source[np.arange(min(len(self.source), _TRIAL_BATCH))]
        return next(replace(self, source=few, notes=[]).inputs(_TRIAL_BATCH))

    def inputs(self, most: int) -> Iterator[Tensor]:
        """Yields the model's inputs in order, at `most` so many at a time."""
        if self.schema:
            for batch in self.schema.encode(self.source, self.notes):
                yield from torch.split(batch, most)
            return
        # As the model got them in training: not even bytes are scaled.
        array = self.source.inputs
        assert isinstance(array, np.ndarray)
        for start in range(0, len(array), most):
            yield torch.from_numpy(np.array(array[start : start + most]))


def _gaps(table: Table, schema: Schema) -> str:
    """Lists the columns that are empty, or have gaps where the training rows had none."""
    listed = []
    for feature in schema.features or []:
        count = int((~table.filled(feature.name)).sum()) if feature.name in table else 0
        if count == len(table) or (count and isinstance(feature, Number) and not feature.gaps):
            listed.append(f"{feature.name} in {count:,} of {len(table):,} rows")
    return ", ".join(listed)


def _ids(source: Source, given: Any) -> tuple[str, pa.Array]:
    """Names the examples by their own ids, as text, or else by their numbers."""
    name, ids = source.ids()
    if source.kind == "images" or (isinstance(source.inputs, Table) and name in source.inputs):
        return name, pa.array(ids, pa.string())
    if hasattr(given, "iloc"):  # a DataFrame
        index = given.index.to_numpy()
        return "index", pa.array(index if index.dtype.kind in "iu" else list(map(str, given.index)))
    return name, pa.array(ids).cast(pa.int64())


def _table(given: Any, options: ReadOptions) -> Source:
    name = f"the {type(given).__name__}"
    try:
        table = pa.table(given)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise InputError(f"cannot read {name} as a table: {error}") from None
    check_distinct(name, table.column_names)
    cells = {column: table[column].combine_chunks() for column in table.column_names}
    rows = np.arange(table.num_rows)
    return Source(name, Table(Sheet(name, cells, rows, mark=options.decimal), rows))


def _array(given: Any) -> Source:
    if isinstance(given, Tensor):
        given = (given.float() if given.dtype == torch.bfloat16 else given).numpy(force=True)
    if not isinstance(given, np.ndarray) or given.dtype.kind not in "fiub" or given.ndim == 0:
        raise InputError(
            "the examples must be a path, a DataFrame, an Arrow table, a dictionary of columns, or "
            f"an array or tensor of numbers with a row for each, not this {type(given).__name__}"
        )
    return Source("the array", given[:, None] if given.ndim == 1 else given)
