"""Infers a schema from the training data, for when the user declares none."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.learning.data.arrays import as_inputs
from fl_chain.learning.data.identifiers import identifies_rows
from fl_chain.learning.data.images import survey
from fl_chain.learning.data.schema import (
    Category,
    Number,
    Scaling,
    Schema,
    label_numbers,
    label_texts,
)
from fl_chain.learning.data.source import Source
from fl_chain.learning.data.table import Table, check_units, for_each_column
from fl_chain.learning.data.texts import key_of, nearest, truth_keys

MAX_CATEGORIES = 1000
MAX_CLASSES = 10_000
# Numbers in a label column are classes, if they are whole and no more than this many.
_FEW_CLASSES = 20
_DATE = re.compile(r"\d{1,4}([-/. ])(\d\d?|[^\W\d]{3,9})\1\d{2,4}\b")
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
        raise InputError("; ".join(["the data holds no example to train on", *notes[:3]]))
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
        shape, white = survey(np.concatenate(arrays).tolist(), options.image_size, notes)
        fields = {"shape": shape, "scaling": white and [Scaling(scale=white)]}
    else:
        fields = _array_fields(arrays, first.name, options)
    return Schema(**fields, **_label_fields(trains, tests, options, notes))


def _features(
    tables: Sequence[Table], options: SchemaOptions, notes: list[str]
) -> list[Number | Category]:
    """Makes a feature of each useful column: a number if at least half of its values are numbers,
    else a category. They are sorted by name, so that no site's order of columns matters."""
    names = {key_of(name): name for table in reversed(tables) for name in table.names}
    for name in (*options.ignore, *options.categorical):
        if key_of(name) not in names:
            raise InputError(f"no table has the column {name!r}: {nearest(name, names.values())}?")
    keys = sorted(names.keys() - set(map(key_of, [*options.ignore, options.label or ""])))
    left_out = list[str]()
    found = for_each_column(keys, lambda key: _feature(names[key], tables, options, left_out))
    if not (features := [feature for feature in found if feature]):
        why = "".join(f"; {note}" for note in left_out)
        raise InputError(f"{tables[0].sheet.file} has no column to learn from{why}")
    notes += left_out
    return features


def _feature(
    name: str, tables: Sequence[Table], options: SchemaOptions, notes: list[str]
) -> Number | Category | None:
    """Returns None for a column that is left out, and says why in `notes`."""
    is_category = key_of(name) in map(key_of, options.categorical)
    if not is_category and identifies_rows(name, tables):
        notes.append(f"left out the column {name!r}, as it only identifies rows")
        return None
    filled = sum(int(table.filled(name).sum()) for table in tables)
    if filled == 0:
        notes.append(f"left out the column {name!r}, which is empty")
        return None
    count = 0 if is_category else sum(table.count_numbers(name) for table in tables)
    if 2 * count < filled or (count < filled and _is_yes_or_no(name, tables)):
        category = _category(name, tables, filled, is_category)
        if not is_category and all(map(_DATE.match, category.values)):
            notes.append(
                f"read the dates in the column {name!r} as categories, each as it is spelled"
            )
        return category
    values = np.concatenate([table.numbers(name) for table in tables])
    check_units(tables, name)
    sample = tables[0][np.arange(min(len(tables[0]), 100))]
    if any(re.fullmatch(r"0\d+", text) for text in sample.spellings(name)):
        notes.append(
            f"read the column {name!r} as numbers, though it has leading zeros: list it in "
            "data.categorical if it holds codes"
        )
    known = values[~np.isnan(values)]
    return Number(name=name, gaps=len(known) < len(values), **_moments(known))


def _is_yes_or_no(name: str, tables: Sequence[Table]) -> bool:
    return (
        truth_keys(value for table in tables for value in table.texts(name).present()) is not None
    )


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
    trains: Sequence[Source], tests: Sequence[Source], options: SchemaOptions, notes: list[str]
) -> dict[str, Any]:
    """Infers the schema's fields for the labels: `classes`, or a regression's `target` or
    `outputs`."""
    sources, label, labels = [*trains, *tests], options.label, trains[0].labels
    if labels is not None and labels.ndim > 1:
        return {"outputs": int(np.prod(labels.shape[1:]))}
    is_open = options.task == "auto" and key_of(label or "") not in map(key_of, options.categorical)
    if options.task == "regression" or (is_open and _looks_continuous(sources, label)):
        if labels is not None and not options.scale_arrays:
            return {}
        check_units([s.inputs for s in sources if isinstance(s.inputs, Table)], label or "")
        return {"target": _moments(np.concatenate([label_numbers(s, label) for s in trains]))}

    classes = _distinct(value for s in sources for value in label_texts(s, label).present())
    if trains[0].kind == "arrays" and all(value.isdecimal() for value in classes):
        # A user's own model scores the classes by their numbers.
        if int(classes[-1]) >= MAX_CLASSES:
            raise InputError(
                f"{trains[0].name} numbers its classes up to {classes[-1]}, and the limit is "
                f"{MAX_CLASSES:,}: number them from 0, or set task=regression"
            )
        classes = list(map(str, range(int(classes[-1]) + 1)))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"a classifier needs 2 to {MAX_CLASSES:,} classes, but the labels have "
            f"{len(classes):,}, such as {classes[0]!r}: check data.label and task"
        )
    if is_open and trains[0].kind == "table":
        _check_classes(classes, sources, label or "", notes)
    return {"classes": classes}


def _check_classes(
    classes: list[str], sources: Sequence[Source], label: str, notes: list[str]
) -> None:
    """Refuses labels that are hardly classes, and reports classes that may be one."""
    remedy = "mend it, or list it in data.categorical if these are its classes"
    rows = sum(map(len, sources))
    if len(classes) > _FEW_CLASSES:
        measured = sum(bool(re.fullmatch(r"[<>~+-]?[\d.,]+ ?\D+", value)) for value in classes)
        if 2 * measured > len(classes) or 2 * len(classes) > rows:
            kind = "numbers with a unit" if 2 * measured > len(classes) else "names or free text"
            raise InputError(
                f"the label {label!r} has {len(classes):,} different texts in {rows:,} rows, such "
                f"as {classes[0]!r}, which look like {kind}: {remedy}"
            )
        return
    for first, second in combinations(classes, 2):
        if _is_one_number(first, second):
            raise InputError(f"the label {label!r} has both {first!r} and {second!r}: {remedy}")
        a, b = (re.sub(r"(?<=\w)[ -](?=\w)", "", key_of(value)) for value in (first, second))
        is_short = a.isalpha() and b.isalpha() and (a.startswith(b) or b.startswith(a))
        is_typo = a.isalpha() and difflib.SequenceMatcher(None, a, b).ratio() > 0.87
        if len(classes) > 2 and (a == b or is_short or is_typo):
            notes.append(f"the label {label!r} has both {first!r} and {second!r}, as two classes")


def _is_one_number(first: str, second: str) -> bool:
    try:
        return float(first) == float(second)
    except ValueError:
        return False


def _looks_continuous(sources: Sequence[Source], label: str | None) -> bool:
    """Tells whether the labels look like a regression's: numbers, and either many different ones or
    not all whole. An array of integers always holds classes."""
    tables = [source.inputs for source in sources if isinstance(source.inputs, Table)]
    count, rows = sum(table.count_numbers(label or "") for table in tables), sum(map(len, tables))
    if tables and (2 * count <= rows or (count < rows and _is_yes_or_no(label or "", tables))):
        return False
    if not tables and all(s.labels is not None and s.labels.dtype.kind != "f" for s in sources):
        return False
    values = np.concatenate([label_numbers(source, label) for source in sources])
    return len(np.unique(values)) > _FEW_CLASSES or bool((values != values.round()).any())


def _moments(values: NDArray[Any]) -> dict[str, Any]:
    """Returns the mean and the scale that standardise `values`. They are summed in sorted order, so
    that the order of the rows changes no digit."""
    ordered = np.sort(values.astype(np.float64))
    # Dividing by a power of two changes no digit, and keeps the squares of huge values finite.
    power = int(np.frexp(max(-ordered[0], ordered[-1]))[1])
    small = np.ldexp(ordered, -power)
    mean, scale = (float(np.ldexp(moment, power)) for moment in (small.mean(), small.std()))
    return {"mean": mean, "scale": max(abs(mean), 1) if ordered[0] == ordered[-1] else scale}


def _distinct(values: Iterable[str]) -> list[str]:
    """Lists the different values, in one spelling each: whole numbers first, by value, and then the
    rest alphabetically. No comes before yes, however they are written."""
    values = sorted(values, reverse=True)
    spellings = dict(zip(truth_keys(values) or map(key_of, values), values, strict=True))

    def order(key: str) -> tuple[int, int, str]:
        return (0, int(key), "") if key.removeprefix("-").isdecimal() else (1, 0, key)

    return [spellings[key] for key in sorted(spellings, key=order)]
