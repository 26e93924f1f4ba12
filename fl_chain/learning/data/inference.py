"""Infers a schema from the training data, for when the user declares none."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.learning.data.arrays import as_inputs
from fl_chain.learning.data.images import common_shape
from fl_chain.learning.data.schema import (
    Category,
    Number,
    Scaling,
    Schema,
    label_numbers,
    label_texts,
)
from fl_chain.learning.data.source import Source
from fl_chain.learning.data.table import Table, key_of, nearest

MAX_CATEGORIES = 1000
MAX_CLASSES = 100_000
# Numbers in a label column are classes, if they are whole and no more than this many.
_FEW_CLASSES = 20
# Arrays with larger values are taken to be unscaled.
_SCALED_LIMIT = 10


@dataclass(frozen=True, kw_only=True)
class SchemaOptions:
    """The user's settings that guide the inference of a schema.

    `scale_arrays` lets the schema rescale the inputs and targets of arrays. It is set for built-in
    models only; a user's own model gets the arrays unscaled.
    """

    label: str | None = None
    task: str = "auto"
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    image_size: int | None = None
    scale_arrays: bool = False


def infer_schema(
    trains: Sequence[Source], tests: Sequence[Source], options: SchemaOptions, notes: list[str]
) -> Schema:
    """Infers one schema that fits all the sources. Scaling and categories come from the training
    examples alone, and classes from the test examples too. Columns left out are reported in
    `notes`."""
    trains, tests = ([source for source in group if len(source)] for group in (trains, tests))
    if not trains:
        raise InputError("the data holds no example to train on")
    first = trains[0]
    for other in (*trains, *tests):
        if other.kind != first.kind:
            raise InputError(f"{first.name} holds {first.kind}, but {other.name} {other.kind}")
    tables = [source.inputs for source in trains if isinstance(source.inputs, Table)]
    arrays = [source.inputs for source in trains if isinstance(source.inputs, np.ndarray)]
    fields: dict[str, Any]
    if tables:
        if not options.label:
            names = ", ".join(tables[0].names[:40])
            raise InputError(f"set data.label to the column of {first.name} to predict: {names}")
        fields = {"label": options.label, "features": _features(tables, options, notes)}
    elif first.kind == "images":
        fields = {"shape": common_shape(np.concatenate(arrays).tolist(), options.image_size)}
    else:
        fields = _array_fields(arrays, first.name, options)
    return Schema(**fields, **_label_fields(trains, tests, options))


def _features(
    tables: Sequence[Table], options: SchemaOptions, notes: list[str]
) -> list[Number | Category]:
    """Makes a feature of each useful column: a number if at least half of its values are numbers,
    else a category. They are sorted by name, so that no site's order of columns matters."""
    names = {key_of(name): name for table in reversed(tables) for name in table.names}
    for name in (*options.ignore, *options.categorical):
        if key_of(name) not in names:
            raise InputError(f"no table has the column {name!r}: {nearest(name, names.values())}?")
    categorical = set(map(key_of, options.categorical))
    features: list[Number | Category] = []
    for key in sorted(names.keys() - set(map(key_of, [*options.ignore, options.label or ""]))):
        name = names[key]
        if key not in categorical and (key == "id" or key.startswith("unnamed:")):
            notes.append(f"left out the column {name!r}, as it only numbers the rows")
            continue
        filled = sum(int(table.filled(name).sum()) for table in tables)
        if filled == 0:
            notes.append(f"left out the column {name!r}, which is empty")
        elif key not in categorical and 2 * sum(t.count_numbers(name) for t in tables) >= filled:
            values = np.concatenate([table.numbers(name) for table in tables])
            known = values[~np.isnan(values)]
            features.append(Number(name=name, gaps=len(known) < len(values), **_moments(known)))
        else:
            features.append(_category(name, tables, filled, key in categorical))
    if not features:
        raise InputError(f"{tables[0].sheet.file} has no column to learn from")
    return features


def _category(name: str, tables: Sequence[Table], filled: int, asked_for: bool) -> Category:
    """Makes a categorical feature of a column, or refuses one with too many different values."""
    values = _distinct(value for table in tables for value in table.texts(name).present())
    # Names and dates teach nothing, and would be listed in the schema for all to read.
    plausible = max(12, min(filled // 3, 3 * isqrt(filled)))
    if len(values) > MAX_CATEGORIES or (len(values) > plausible and not asked_for):
        raise InputError(
            f"the column {name!r} has {len(values):,} different texts in {filled:,} rows, as names "
            f"or dates do: list it in data.ignore, or up to {MAX_CATEGORIES:,} in data.categorical"
        )
    return Category(name=name, values=values)


def _array_fields(
    arrays: Sequence[NDArray[Any]], name: str, options: SchemaOptions
) -> dict[str, Any]:
    """Infers the schema's `shape` for arrays, and its `scaling` if they look unscaled."""
    sample = as_inputs(arrays[0][:1], name)
    fields: dict[str, Any] = {"shape": sample.shape[1:]}
    if options.scale_arrays and all(array.shape[1:] == sample.shape[1:] for array in arrays):
        rows = np.concatenate([as_inputs(a, name).reshape(len(a), -1) for a in arrays])
        if rows.dtype.kind != "f" or np.abs(rows).max() > _SCALED_LIMIT:
            # All pixels get one scale, so that an image keeps its contrast.
            uniform = [Scaling(scale=np.abs(rows).max() or 1)] * rows.shape[1]
            fields["scaling"] = uniform if sample.ndim > 2 else [_moments(c) for c in rows.T]
    return fields


def _label_fields(
    trains: Sequence[Source], tests: Sequence[Source], options: SchemaOptions
) -> dict[str, Any]:
    """Infers the schema's fields for the labels: `classes`, or a regression's `target` or
    `outputs`."""
    sources, label, labels = [*trains, *tests], options.label, trains[0].labels
    if labels is not None and labels.ndim > 1:
        return {"outputs": int(np.prod(labels.shape[1:]))}
    if options.task == "regression" or (
        options.task == "auto" and _looks_continuous(sources, label)
    ):
        if labels is not None and not options.scale_arrays:
            return {}
        return {"target": _moments(np.concatenate([label_numbers(s, label) for s in trains]))}

    classes = _distinct(value for s in sources for value in label_texts(s, label).present())
    if trains[0].kind == "arrays" and all(value.isdecimal() for value in classes):
        # A user's own model scores the classes by their numbers.
        classes = list(map(str, range(min(int(classes[-1]), MAX_CLASSES) + 1)))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"a classifier needs 2 to {MAX_CLASSES:,} classes, but the labels have "
            f"{len(classes):,}, such as {classes[0]!r}: check data.label and task"
        )
    return {"classes": classes}


def _looks_continuous(sources: Sequence[Source], label: str | None) -> bool:
    """Tells whether the labels look like a regression's: numbers, and either many different ones or
    not all whole. An array of integers always holds classes."""
    tables = [source.inputs for source in sources if isinstance(source.inputs, Table)]
    if tables and 2 * sum(t.count_numbers(label or "") for t in tables) <= sum(map(len, tables)):
        return False
    if not tables and all(s.labels is not None and s.labels.dtype.kind != "f" for s in sources):
        return False
    values = np.concatenate([label_numbers(source, label) for source in sources])
    return len(np.unique(values)) > _FEW_CLASSES or bool((values != values.round()).any())


def _moments(values: NDArray[Any]) -> dict[str, Any]:
    """Returns the mean and the scale that standardise `values`. They are summed in sorted order, so
    that the order of the rows changes no digit."""
    ordered = np.sort(values.astype(np.float64))
    mean = float(ordered.mean())
    constant = ordered[0] == ordered[-1]
    return {"mean": mean, "scale": max(abs(mean), 1) if constant else float(ordered.std())}


def _distinct(values: Iterable[str]) -> list[str]:
    """Lists the different values, in one spelling each: whole numbers first, by value, and then the
    rest alphabetically."""
    spellings = {key_of(value): value for value in sorted(values, reverse=True)}

    def order(key: str) -> tuple[int, int, str]:
        return (0, int(key), "") if key.removeprefix("-").isdecimal() else (1, 0, key)

    return [spellings[key] for key in sorted(spellings, key=order)]
