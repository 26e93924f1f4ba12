"""The schema, which makes all clients encode their data alike: the features in order, their
scaling, and the classes."""

import warnings
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from fl_chain.config.settings import DataSettings
from fl_chain.config.validation import validated
from fl_chain.errors import InputError
from fl_chain.learning.data.arrays import as_inputs
from fl_chain.learning.data.images import ImageFiles
from fl_chain.learning.data.memory import check_fits
from fl_chain.learning.data.options import ReadOptions
from fl_chain.learning.data.source import Source, read_unlabelled
from fl_chain.learning.data.sparse import Entry, SparseRows, dense_rows
from fl_chain.learning.data.table import Table, for_each_column
from fl_chain.learning.data.texts import Texts, key_of
from fl_chain.learning.evidence import in_unit, last_activation
from fl_chain.learning.reading import Reading
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model
from fl_chain.runs import committed_path

# `encode` gives at most this many examples at once, and fewer if they hold more values than that.
_BATCH_ROWS, _BATCH_VALUES = 4096, 2**22
# A table is kept sparse if it has this many inputs more than four for each column.
_DENSE_EXTRA = 256


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Scaling(_Strict):
    """Standardises values, by subtracting `mean` and dividing by `scale`."""

    mean: float = 0
    scale: float = Field(default=1, gt=0)

    def apply(self, values: NDArray[Any]) -> Floats:
        with np.errstate(over="ignore"):
            return np.asarray((values - self.mean) / self.scale)


class Number(Scaling):
    """A numeric column, as one standardised input. A missing value becomes the mean; with `gaps`, a
    second input is 1 where the value was missing."""

    name: str
    gaps: bool = False

    @property
    def width(self) -> int:
        return 1 + self.gaps

    def entries(self, table: Table, notes: list[str]) -> list[Entry]:
        """Encodes this column of `table`, as the place and the value of each of its inputs."""
        values = self.apply(table.numbers(self.name))
        if (too_large := np.abs(values) > np.finfo(np.float32).max).any():
            cell = table.describe(self.name, too_large.argmax())
            raise InputError(f"{cell}, which is too large for the schema's scale, {self.scale:g}")
        gaps = np.isnan(values)
        entries: list[Entry] = [(0, np.where(gaps, 0, values).astype(np.float32)), (1, gaps)]
        return entries[: self.width]


class Category(_Strict):
    """A categorical column, one-hot encoded. A missing or an unknown value sets no input."""

    name: str
    values: list[str]

    @property
    def width(self) -> int:
        return len(self.values)

    def entries(self, table: Table, notes: list[str]) -> list[Entry]:
        """Encodes this column of `table`, and reports unknown values in `notes`."""
        indices = table.texts(self.name).places_in(self.values)
        if len(unknown := np.flatnonzero((indices < 0) & table.filled(self.name))):
            notes.append(
                f"{table.describe(self.name, unknown[0])}, which the schema lacks: "
                f"{len(unknown)} such values count as missing"
            )
        return [(np.maximum(indices, 0), indices >= 0)] if self.values else []


class Schema(_Strict):
    """Says how examples become a model's inputs and targets. docs/data.md describes its file.

    Tables have `label` and `features`; arrays and images have a `shape`. Without `classes` the task
    is a regression, and `target` scales its values. `class_counts` are for people to read.
    """

    format: Literal[1] = 1
    label: str | None = None
    classes: Annotated[list[str], Field(min_length=2)] | None = None
    class_counts: list[int] | None = None
    target: Scaling | None = None
    outputs: int = Field(default=1, ge=1)
    shape: tuple[int, ...] = ()
    scaling: list[Scaling] | None = None
    features: list[Number | Category] | None = None
    # Whether a model's one score is a probability. Its own file holds that, and not the schema's.
    _probabilities: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _count_outputs(cls, values: Any) -> Any:
        classes = values.get("classes") if isinstance(values, dict) else None
        return {**values, "outputs": len(classes)} if isinstance(classes, list) else values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.shape and not (self.features and self.label):
            raise ValueError("it needs a label and features, or a shape")
        columns = [self.label or "", *(feature.name for feature in self.features or [])]
        for names in (columns, self.classes or []):
            if len(set(map(key_of, names))) < len(names):
                raise ValueError("it lists a column or a class twice")
        return self

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Reads a schema from its file, or from a run folder. The latter knows how the run's model
        gives its outputs."""
        if Path(path).is_dir() and (model := committed_path(Path(path))).is_file():
            return cls.load(Path(path, "schema.json")).for_model(Model(model.read_bytes()))
        path = Path(path, "schema.json") if Path(path).is_dir() else Path(path)
        try:
            return cls.model_validate_json(path.read_text("utf-8-sig"))
        except ValidationError as invalid:
            error = invalid.errors()[0]
            cause = f"{'.'.join(map(str, error['loc']))}: {error['msg']}".removeprefix(": ")
            raise InputError(f"{path} is not a schema that this version reads: {cause}") from None
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"cannot read {path}: {error}") from None

    def for_model(self, model: Model) -> Self:
        """Returns the schema with `predictions` that read outputs as this model gives them."""
        reading, schema = Reading.from_record(model.layout.objective), self.model_copy()
        if reading and reading.kind == "yes-or-no":
            schema._probabilities = reading.probabilities
        return schema

    def dumps(self) -> str:
        return self.model_dump_json(indent=2, exclude_none=True) + "\n"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (sum(f.width for f in self.features),) if self.features else self.shape

    @property
    def columns(self) -> list[str]:
        return [feature.name for feature in self.features or []]

    def inputs(self, path: str | Path, decimal: str | None = None, **options: Any) -> Tensor:
        """Reads a table and encodes its rows as the model's inputs. The table needs no label.
        Keywords are the settings `data.decimal`, `encoding`, `sheet` and `columns`."""
        if not self.features:
            raise InputError("this schema is not a table's")
        reading = ReadOptions.of(validated(DataSettings, {"decimal": decimal, **options}))
        notes = list[str]()
        inputs = self._inputs(read_unlabelled(Path(path), self.columns, reading, notes), notes)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return inputs

    def encode(self, source: Source, notes: list[str]) -> Iterator[Tensor]:
        """Yields the model's inputs for all of a source's examples, in order and in batches. It
        needs no labels."""
        self._check_kind(source)
        size = min(_BATCH_ROWS, 1 + _BATCH_VALUES // prod(self.input_shape))
        if isinstance(source.inputs, np.ndarray) and source.kind == "images":
            for start in range(0, len(source), size):
                files = source.inputs[start : start + size].tolist()
                images = self._images(files, torch.empty(len(files)))
                yield torch.stack([images[index][0] for index in range(len(files))])
        elif isinstance(source.inputs, Table) and len(source) and self._is_sparse:
            rows = self._sparse(source.inputs, torch.empty(len(source)), notes)
            yield from map(rows.inputs_at, torch.split(torch.arange(len(rows)), size))
        elif len(source):
            yield from torch.split(self._inputs(source, notes), size)

    def predictions(self, outputs: Tensor, probabilities: bool | None = None) -> list[Any]:
        """Decodes a model's outputs into classes, or into values in the label's own units.
        `probabilities` says whether one score for a row is a probability or a logit, where the
        schema is not that of the model's run."""
        values = outputs.detach().double().reshape(len(outputs), -1)
        if self.classes and values.shape[1] > 1:
            return [self.classes[index] for index in values.argmax(1).tolist()]
        if self.classes:
            known = self._probabilities if probabilities is None else probabilities
            threshold = 0.5 * (_are_probabilities(outputs) if known is None else known)
            return [self.classes[is_above] for is_above in (values[:, 0] > threshold).tolist()]
        scaling = self.target or Scaling()
        return (values * scaling.scale + scaling.mean).squeeze(1).tolist()

    def dataset(self, source: Source, notes: list[str]) -> Dataset[Any]:
        """Encodes a source as a torch dataset of inputs and targets."""
        if len(source) == 0:
            return TensorDataset(torch.empty(0, *self.input_shape), torch.empty(0))
        self._check_kind(source)
        targets = torch.from_numpy(self._targets(source))
        if isinstance(source.inputs, np.ndarray) and source.kind == "images":
            return self._images(source.inputs.tolist(), targets)
        if isinstance(source.inputs, Table) and self._is_sparse:
            return self._sparse(source.inputs, targets, notes)
        return TensorDataset(self._inputs(source, notes), targets)

    def _check_kind(self, source: Source) -> None:
        is_fit = (source.kind == "table") == bool(self.features)
        if not is_fit or (source.kind == "images" and len(self.shape) != 3):
            raise InputError(f"{source.name} holds {source.kind}, which the schema is not for")

    @property
    def _is_sparse(self) -> bool:
        return self.input_shape[0] > 4 * len(self.columns) + _DENSE_EXTRA

    def _images(self, files: list[Path], targets: Tensor) -> ImageFiles:
        return ImageFiles(
            files, targets, self.shape, self.scaling[0].scale if self.scaling else None
        )

    def _sparse(self, table: Table, targets: Tensor, notes: list[str]) -> SparseRows:
        return SparseRows.of(self._entries(table, notes), self.input_shape[0], targets)

    def _entries(self, table: Table, notes: list[str]) -> list[Entry]:
        features, entries, start = self.features or [], list[Entry](), 0
        encoded = for_each_column(features, lambda feature: feature.entries(table, notes))
        for feature, own in zip(features, encoded, strict=True):
            entries += [(start + place, values) for place, values in own]
            start += feature.width
        return entries

    def _inputs(self, source: Source, notes: list[str]) -> Tensor:
        if isinstance(source.inputs, Table):
            check_fits(4 * len(source) * self.input_shape[0], source.name)
            return dense_rows(self._entries(source.inputs, notes), len(source), self.input_shape[0])
        array = as_inputs(source.inputs, source.name)
        if array.shape[1:] != self.shape:
            raise InputError(
                f"{source.name} has inputs of shape {array.shape[1:]}, not {self.shape}"
            )
        if self.scaling:
            each = self.scaling * prod(self.shape) if len(self.scaling) == 1 else self.scaling
            columns = zip(each, array.reshape(len(array), -1).T, strict=True)
            scaled = np.stack([s.apply(column) for s, column in columns], 1, dtype=np.float32)
            array = scaled.reshape(array.shape)
        return torch.from_numpy(array)

    def _targets(self, source: Source) -> NDArray[Any]:
        if not self.classes:
            values = label_numbers(source, self.label)
            values = (self.target or Scaling()).apply(values)
            if np.abs(values).max() > np.finfo(np.float32).max:
                raise InputError(f"{source.name} has a target that is too large for 32 bits")
            return values.astype(np.float32)
        texts = label_texts(source, self.label)
        indices = texts.places_in(self.classes)
        if (indices < 0).any():
            unknown = texts.values[texts.codes[indices.argmin()]]
            raise InputError(f"{source.name} has the class {unknown!r}, which the schema lacks")
        return indices


def _are_probabilities(scores: Tensor) -> bool:
    """Tells single scores from logits by themselves. Raises if that is unclear, and matters."""
    if not in_unit(scores):
        return False
    if last_activation(scores) or not bool(((scores > 0) & (scores <= 0.5)).any()):
        return True
    raise InputError(
        "these outputs could be logits or probabilities: use the run's own schema, or pass "
        "probabilities=True or False"
    )


def label_texts(source: Source, label: str | None) -> Texts:
    """Returns a source's labels as text, for a classifier. `label` names a table's column."""
    if isinstance(source.inputs, Table):
        return source.inputs.texts(label or "")
    assert source.labels is not None
    values, codes = np.unique(source.labels, return_inverse=True)
    values = values.astype(np.int64) if values.dtype == bool else values
    return Texts.of(pa.array(values.astype(str).tolist(), pa.string())).take(codes)


def label_numbers(source: Source, label: str | None) -> Floats:
    """Returns a source's labels as finite numbers, for a regression, or raises `InputError`."""
    labels = (
        source.inputs.numbers(label or "") if isinstance(source.inputs, Table) else source.labels
    )
    assert labels is not None
    if labels.dtype.kind in "US" or not np.isfinite(labels).all():
        raise InputError(f"a regression needs a finite number as each target in {source.name}")
    return labels.astype(np.float64)
