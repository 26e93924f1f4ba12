"""Predicts by a model on the disk: of a run folder, of a deployed client's output, or in a file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import torch
from torch import Tensor, nn

from fl_chain import runs
from fl_chain.config.functions import load_function
from fl_chain.config.recipe import Recipe
from fl_chain.config.settings import Settings
from fl_chain.errors import InputError, UnusableUpdate
from fl_chain.learning.as_built import AsBuilt, lazy_layers
from fl_chain.learning.data.options import ReadOptions
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.learner import Learner
from fl_chain.learning.models import MODELS
from fl_chain.learning.randomness import seeded
from fl_chain.learning.reading import Reading
from fl_chain.learning.state import copied
from fl_chain.model_files import committed_hash, read_model
from fl_chain.prediction.meaning import Meaning
from fl_chain.prediction.predictor import Predictor, changed_settings, model_name
from fl_chain.prediction.sources import Unlabelled
from fl_chain.protocol.model import Model
from fl_chain.training.workload import MakeModel, takes_sizes

OwnModel = str | nn.Module | Callable[..., nn.Module] | None


def predict(
    run: str | Path, examples: Any, *, model: OwnModel = None, last: bool = False, **settings: Any
) -> pa.Table:
    """Predicts as `fl-chain predict` does, by a run folder, a client's output or a model's file.
    `model` is the module or its function, where the run does not name that."""
    return pa.Table.from_batches(predictions(Path(run), examples, model, last, settings))


def predictions(
    run: Path, given: Any, own: OwnModel, last: bool, changes: Mapping[str, Any]
) -> Iterator[pa.RecordBatch]:
    """Gives the batches of predictions for the `given` examples. `changes` are the user's
    settings."""
    saved = _Saved.at(run, last)
    kept = {key: value for key, value in saved.settings.items() if key in runs.FOR_PREDICTING}
    settings = changed_settings(kept, changes, "seed", "train.device")
    is_flowers = saved.settings.get("flower.client") and settings.model in MODELS
    if own is None and ("model" not in kept or is_flowers):
        raise InputError(
            f"{run} does not name its model's code: give --model MODULE:FUNCTION, for the function "
            "that makes the module, or model= in Python"
        )
    make = _maker(settings.model if own is None else own, is_stored=own is None)
    schema_file = settings.data.schema_file or saved.schema
    schema = Schema.load(schema_file) if schema_file else None
    examples = Unlabelled.of(given, schema, ReadOptions.of(settings.data))
    module = _loaded(make, saved.model, examples, settings)
    meaning = Meaning.of(Reading.from_record(saved.model.layout.objective), settings)
    return Predictor(module, meaning, saved.threshold, saved.name).batches(examples)


@dataclass(frozen=True)
class _Saved:
    """One of a run's models, with the settings and the schema's file that the run has stored."""

    model: Model
    name: str
    threshold: float | None
    settings: Mapping[str, Any]
    schema: Path | None

    @classmethod
    def at(cls, path: Path, last: bool) -> Self:
        if not path.exists():
            raise InputError(f"there is no run folder or model {path}")
        file = path / runs.MODEL if path.is_dir() else path
        folders = [runs.output_beside(file)]
        folders += [file.parent] if file.name in (runs.MODEL, runs.BEST) else []
        for folder in folders:
            if summary := runs.read_summary(folder, runs.OUTPUT) or runs.read_summary(folder):
                try:
                    return cls._of(folder, file, summary, last)
                except (LookupError, TypeError, AttributeError) as error:
                    raise InputError(f"the summary in {folder} is damaged: {error!r}") from None
        if path.is_dir():
            raise InputError(f"{path} is neither a run folder nor a client's output")
        return cls(read_model(path), f"the model in {path}", None, {}, None)

    @classmethod
    def _of(cls, folder: Path, file: Path, summary: Mapping[str, Any], last: bool) -> Self:
        if summary.get("rounds") == []:
            raise InputError(f"the run in {folder} has trained no round yet")
        if folder != file.parent and committed_hash(file).hex() != summary["model_hash"]:
            raise InputError(f"{folder} was saved with another model than {file} holds now")
        best = None if last else summary.get("best")
        if best:
            file = folder / runs.BEST
        elif folder == file.parent:
            # After a kill there is only what trains, which the module's own base completes.
            whole = folder / runs.MODEL
            file = whole if whole.exists() else runs.committed_path(folder)
        chosen, name = best or summary, model_name(best and best["round"])
        if not file.exists() or (model := read_model(file)).hash.hex() != chosen["model_hash"]:
            raise InputError(
                f"{file} is not {name} of {folder}: if the run has not ended, wait or resume it"
            )
        threshold, settings = chosen.get("threshold"), dict(summary["settings"])
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"the summary in {folder} has the threshold {threshold}")
        if settings.get("task") == "auto":  # its scores show what it was taken for
            tasks = {"accuracy": "classification", "r2": "regression"}
            known = (task for score, task in tasks.items() if summary.get(score) is not None)
            settings["task"] = "auto" if settings["train.loss"] != "auto" else next(known, "auto")
        schema = folder / runs.SCHEMA
        return cls(model, name, threshold, settings, schema if schema.exists() else None)


def _maker(own: OwnModel, is_stored: bool) -> MakeModel:
    if isinstance(own, nn.Module):
        return partial(copied, own)
    assert own is not None
    try:
        return MODELS.get(str(own)) or load_function("model", own, MODELS)
    except InputError as error:
        remedy = "; go to the folder that has the run's code, or give --model" * is_stored
        raise InputError(f"{error}{remedy}") from error


def _loaded(make: MakeModel, model: Model, examples: Unlabelled, settings: Settings) -> nn.Module:
    """Builds the module as training did, and loads the model into it."""
    first = examples.first()
    misfit = None
    for sizes in _possible_sizes(make, model, examples.schema, first):
        with seeded(settings.seed):  # it may have random constants that no model file holds
            learner = Learner(_made(make, sizes), Recipe(device=settings.train.device))
            trial = learner.examples((first, torch.zeros(len(first))), examples.source.name)
            if lazy_layers(learner.module):
                learner.shape_lazy_layers(trial, AsBuilt(learner.module))
            try:
                module = learner.load(model)
            except UnusableUpdate as error:
                misfit = misfit or error
                continue
            learner.skip_starts_from_data(trial, AsBuilt(module))
            return module
    raise InputError(f"the module does not fit the saved model: {misfit}")


def _made(make: MakeModel, sizes: tuple[Any, ...]) -> nn.Module:
    try:
        return make(*sizes)
    except TypeError as error:
        raise InputError(
            "the model's function must take no arguments, or the inputs' shape and the count of "
            f"outputs, but with {sizes or 'none'} it raised TypeError: {error}"
        ) from error


def _possible_sizes(
    make: MakeModel, model: Model, schema: Schema | None, inputs: Tensor
) -> list[tuple[Any, ...]]:
    """The arguments to try for a model's function. Without a schema, only the model's own tensors
    show its count of outputs."""
    if not takes_sizes(make):
        return [()]
    if schema:
        return [(schema.input_shape, schema.outputs)]
    counts = {len(tensor) for tensor in model.tensors.values() if tensor.ndim}
    return [(tuple(inputs.shape[1:]), count) for count in sorted(counts)]
