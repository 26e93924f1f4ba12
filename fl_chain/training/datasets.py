"""Turns the settings `data.*` into the clients' datasets and a test set."""

import glob
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from fl_chain.config.functions import is_reference, load_function, name_of
from fl_chain.config.settings import Settings
from fl_chain.config.validation import Function
from fl_chain.errors import InputError
from fl_chain.learning.data.idx import is_idx_folder, mnist_folder
from fl_chain.learning.data.images import note_unused, visible
from fl_chain.learning.data.inference import SchemaOptions, infer_schema
from fl_chain.learning.data.options import ReadOptions
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.data.source import Source, read_source
from fl_chain.learning.data.sparse import SparseRows
from fl_chain.learning.data.splits import SPLITS, Indices
from fl_chain.learning.data.texts import GAPS, key_of
from fl_chain.learning.examples import DatasetExamples, all_targets, is_dataset
from fl_chain.training.statistics import far_columns

Data = Dataset[Any]

_REGRESSION_BINS = 10
# The files of a folder that are sites. Beside the first kind, the second is often a copy or a
# codebook.
_SITE_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", ".npz"), (".xlsx", ".csv.gz", ".tsv.gz")


@dataclass(frozen=True)
class Datasets:
    """A federation's data: a dataset or a Flower client for each client, and the test set.

    `schema` describes data that came from files, and `notes` say what was left out of those, and
    why. Sites validate by default on a user's `own_files`, which MNIST and its like are not.
    """

    clients: list[Any] = field(repr=False)
    test: Data | None = field(repr=False)
    schema: Schema | None = field(default=None, repr=False)
    notes: list[str] = field(default_factory=list)
    own_files: bool = field(default=False, repr=False)


def load_data(
    source: str | Path | Sequence[str | Path] | Callable[[], Any],
    *,
    clients: int | None = None,
    seed: int = 0,
    task: str = "auto",
    **data: Any,
) -> Datasets:
    """Reads files, or calls a function that gives (train, test), and splits the data for
    `simulate`. Other keywords are the settings `data.*`, as in `label="y"`."""
    given = {"seed": seed, "task": task, "data": {"source": source, **data}}
    return datasets_of(Settings.of(given, {"clients": clients} if clients else {}), False)


def datasets_of(settings: Settings, scale_arrays: bool, schema: Schema | None = None) -> Datasets:
    """Loads `data.source`, and splits it among the clients unless each has its own part. A
    built-in model needs `scale_arrays`; a user's own gets arrays as they are."""
    data = settings.data
    if _names_a_function(data.source):
        loaded = _from_function(data.source[0])
    else:
        schema = Schema.load(data.schema_file) if data.schema_file else schema
        loaded = _from_files(settings, schema, data.holdout, scale_arrays)
    if len(loaded.clients) == 1:
        return replace(loaded, clients=_split(loaded.clients[0], settings))
    if settings.data.split != "iid":
        raise InputError("data.split needs one source to split, but each client has its own")
    return loaded


def own_datasets(settings: Settings, schema: Schema | None) -> Datasets:
    """Loads one site's own data. Nothing is split, or held out unless it sets `data.holdout`."""
    data = settings.data
    if _names_a_function(data.source):
        loaded = load_function("--data", data.source[0], ["a file", "a folder"])()
        is_pair = isinstance(loaded, tuple) and is_dataset(loaded[0])
        return Datasets([loaded[0] if is_pair else loaded], loaded[1] if is_pair else None, schema)
    if schema is None:
        raise InputError(
            "sites that read their own files need one schema, and the federation has none: the "
            "owner must set data.schema"
        )
    holdout = data.holdout if "holdout" in data.model_fields_set else 0
    parts = _from_files(settings, schema, holdout, scale_arrays=False)
    return replace(parts, clients=[joined(parts.clients)])


def own_sources(settings: Settings, schema: Schema | None, notes: list[str]) -> list[Source]:
    """Reads one site's own files as they are."""
    if _names_a_function(settings.data.source):
        raise InputError("a schema is made from files, and a function gives a dataset of its own")
    return [train for train, _ in _read_sources(settings.data.source, settings, schema, notes)]


def inferred_schema(settings: Settings, notes: list[str]) -> Schema:
    """The schema that one site's own files suggest."""
    return infer_schema(own_sources(settings, None, notes), [], _options(settings, False), notes)


def _options(settings: Settings, scale_arrays: bool) -> SchemaOptions:
    data = settings.data
    return SchemaOptions(
        label=data.label,
        task=settings.known_task,
        ignore=data.ignore,
        categorical=data.categorical,
        image_size=data.image_size,
        scale_arrays=scale_arrays,
    )


def _names_a_function(sources: Sequence[Function]) -> bool:
    first, *others = sources
    return not others and (callable(first) or (is_reference(first) and not Path(first).exists()))


def _read_sources(
    names: Sequence[Function], settings: Settings, schema: Schema | None, notes: list[str]
) -> list[tuple[Source, Source | None]]:
    data = settings.data
    label, columns = (schema.label, schema.columns) if schema else (data.label, [])
    classes: Sequence[str] | None = None
    if schema:
        classes = schema.classes or ()
    elif key_of(label or "") in map(key_of, data.categorical):
        classes = GAPS
    return [
        read_source(path, label, columns, ReadOptions.of(data), notes, classes)
        for name in names
        for path in _expand(name_of(name), notes)
    ]


def _from_function(reference: Function) -> Datasets:
    loaded = load_function("data.source", reference, ["mnist", "a file", "a folder"])()
    if isinstance(loaded, Datasets):
        return loaded
    if not isinstance(loaded, tuple | list) or len(loaded) != 2:
        raise InputError(f"{name_of(reference)} must return two datasets: (train, test)")
    train, test = loaded
    is_several = isinstance(train, list) and all(map(is_dataset, train))
    return Datasets(train if is_several and train else [train], test)


def _from_files(
    settings: Settings, schema: Schema | None, holdout: float, scale_arrays: bool
) -> Datasets:
    data, notes = settings.data, list[str]()
    read = _read_sources(data.source, settings, schema, notes)
    trains, tests = [train for train, _ in read], [test for _, test in read if test]
    if data.test:
        given = _read_sources(data.test, settings, schema, notes)
        replaced = [test for test in tests if all(test.name != s.name for s, _ in given)]
        notes += [f"{test.name}: left out its test set, for data.test" for test in replaced]
        own = {train.name for train in trains}
        unused = [train for train, test in given if test and train.name not in own]
        notes += [f"{train.name}: left out its training set" for train in unused]
        tests = [test or train for train, test in given]
    elif not tests and holdout:
        rng = np.random.default_rng([settings.seed, 6])
        for place, source in enumerate(trains):
            held = rng.permutation(len(source)) < int(holdout * len(source))
            trains[place] = source[np.flatnonzero(~held)]
            tests.append(source[np.flatnonzero(held)])
    is_declared = schema is not None
    schema = schema or infer_schema(trains, tests, _options(settings, scale_arrays), notes)
    clients = [schema.dataset(source, notes) for source in trains]
    notes += far_columns(trains, schema, is_declared)
    test = joined([schema.dataset(source, notes) for source in tests if source])
    is_benchmark = Path(trains[0].name).is_dir() and is_idx_folder(Path(trains[0].name))
    return Datasets(clients, test, schema, notes, own_files=not is_benchmark)


def _expand(name: str, notes: list[str]) -> list[Path]:
    """The files that a pattern or a folder of tables stands for, with site2 before site10."""
    if name == "mnist":
        return [mnist_folder()]
    path = Path(name).expanduser()
    if path.is_dir():
        entries = visible(path)
        plain, others = ([e for e in entries if e.name.lower().endswith(s)] for s in _SITE_SUFFIXES)
        files = plain or others
        if not files or any(entry.is_dir() or "-ubyte" in entry.name for entry in entries):
            return [path]
        note_unused(path, sorted(set(entries) - set(files)), notes)
    elif path.exists() or not (files := list(map(Path, glob.glob(str(path))))):  # noqa: PTH207
        return [path]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def joined(parts: list[Data]) -> Any:
    """Concatenates datasets. None if there are none."""
    if len(parts) < 2:
        return parts[0] if parts else None
    if sparse := [part for part in parts if isinstance(part, SparseRows)]:
        is_all = sum(map(len, sparse)) == len(whole := ConcatDataset[Any](parts))
        return SparseRows.joined(sparse) if is_all else whole
    tensors = [part.tensors for part in parts if isinstance(part, TensorDataset)]
    if len(tensors) < len(parts):
        return ConcatDataset(parts)
    return TensorDataset(*map(torch.cat, zip(*tensors, strict=True)))


def _split(train: Data, settings: Settings) -> list[Data]:
    examples = DatasetExamples(train, "the training set")
    if len(examples) < settings.clients:
        raise InputError(
            f"{len(examples)} training examples are too few for {settings.clients} clients"
        )
    kind, _, skew = settings.data.split.partition(":")
    groups = np.zeros(len(examples), np.int64) if kind == "iid" else _groups(examples)
    rng = np.random.default_rng([settings.seed, 1])
    parts = SPLITS[kind](groups, settings.clients, float(skew or 0), rng)
    indices: list[Any] = [torch.from_numpy(part) for part in parts]
    return [Subset(examples.dataset, part) for part in indices]


def _groups(examples: DatasetExamples) -> Indices:
    """Each example's group in a skewed split: its class, or the decile of its regression target."""
    try:
        targets = all_targets(examples).reshape(len(examples), -1).numpy()
    except InputError as error:
        raise InputError(f"data.split cannot skew by the targets: {error}") from error
    if targets.shape[1] > 1:
        return np.asarray(targets.argmax(axis=1))
    if targets.dtype.kind != "f":
        return targets[:, 0]
    edges = np.quantile(targets, np.linspace(0, 1, _REGRESSION_BINS + 1)[1:-1])
    return np.searchsorted(edges, targets[:, 0])
