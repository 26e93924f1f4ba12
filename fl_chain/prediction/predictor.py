"""Turns examples into columns of predictions, a batch at a time."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import floor, log10
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from fl_chain.config.loading import flatten
from fl_chain.config.settings import Settings
from fl_chain.errors import InputError
from fl_chain.learning.calling import Caller, scores_in
from fl_chain.learning.data.options import ReadOptions
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.reading import Reading
from fl_chain.learning.scores import chosen_classes, log_odds_of
from fl_chain.learning.state import structure_kept
from fl_chain.prediction.meaning import Meaning
from fl_chain.prediction.sources import Unlabelled

# Examples in a batch: a table's rows, or any others, which may be images or long texts.
_ROWS, _OTHERS = 4096, 128
_DIGITS = 7  # of a float32


@dataclass(frozen=True)
class Predictor:
    """A trained module, with all that it takes to read its outputs. `name` says which of a run's
    models it is, and `threshold` is that of `chosen_classes`."""

    module: nn.Module
    meaning: Meaning
    threshold: float | None
    name: str

    def batches(self, examples: Unlabelled) -> Iterator[pa.RecordBatch]:
        """Yields each example's id and prediction, and a classifier's probabilities. Says on
        standard error which model it uses, and what was left out of the examples."""
        schema, start = examples.schema, 0
        inputs = examples.inputs(_ROWS if examples.source.kind == "table" else _OTHERS)
        first = examples.first()
        caller = Caller(self.module, next(self.module.parameters()).device)
        with structure_kept(self.module), torch.enable_grad():
            trial = scores_in(caller.call(self.module.eval(), first))
            reading = self.meaning.reading_of(_with_a_row_each(trial, first), schema)
        print(self._announcement(reading), file=sys.stderr)
        for batch in inputs:
            while examples.notes:
                print(examples.notes.pop(0), file=sys.stderr)
            with structure_kept(self.module), torch.no_grad():
                outputs = _with_a_row_each(scores_in(caller.call(self.module.eval(), batch)), batch)
            rows = outputs.reshape(len(batch), -1).cpu()
            rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
            ids = examples.ids.slice(start, len(batch))
            if reading.kind == "values":
                _check_finite(rows, ids, examples)
                columns = _numbered("prediction", _in_units(rows, schema))
            else:
                columns = self._classified(reading, rows, ids, examples)
            yield pa.record_batch({examples.id_name: ids, **columns})
            start += len(batch)

    def _classified(
        self, reading: Reading, rows: Tensor, ids: pa.Array, examples: Unlabelled
    ) -> dict[str, Any]:
        logits, schema = reading.logits(rows), examples.schema
        is_multilabel = reading.kind == "yes-or-no" and rows.shape[1] > 1
        probabilities = (logits if is_multilabel else log_odds_of(logits)).sigmoid().float()
        _check_finite(probabilities, ids, examples)
        if is_multilabel:
            answers = chosen_classes(logits.reshape(-1, 1), self.threshold).reshape(rows.shape)
            columns = _numbered("prediction", answers.numpy())
            return columns | _numbered("probability", probabilities.numpy())
        classes = schema.classes if schema and schema.classes else range(probabilities.shape[1])
        chosen = pa.array(classes).take(chosen_classes(logits, self.threshold).numpy())
        names = (f"probability_{name}" for name in classes)
        return {"prediction": chosen, **dict(zip(names, probabilities.numpy().T, strict=True))}

    def _announcement(self, reading: Reading) -> str:
        threshold = 0.5 if self.threshold is None else self.threshold
        cut = f"a threshold of {threshold:.6g}" if reading.classes == 2 else "no threshold"
        return f"predicting by {self.name}, with {cut}"


def predict_in_memory(
    predictor: Predictor, schema: Schema | None, given: Any, changes: Mapping[str, Any]
) -> pa.Table:
    """Gives all the predictions for the `given` examples, under the user's settings `changes`."""
    if not isinstance(predictor.module, nn.Module):
        raise InputError("predict needs a torch module, and Flower clients gave only arrays")
    meaning = predictor.meaning
    settings = changed_settings({"task": meaning.task, "train.outputs": meaning.outputs}, changes)
    meaning = replace(meaning, task=settings.task, outputs=settings.train.outputs)
    schema = Schema.load(settings.data.schema_file) if settings.data.schema_file else schema
    examples = Unlabelled.of(given, schema, ReadOptions.of(settings.data))
    return pa.Table.from_batches(replace(predictor, meaning=meaning).batches(examples))


def changed_settings(stored: Mapping[str, Any], changes: Mapping[str, Any], *more: str) -> Settings:
    """Lays a user's settings over a run's. Refuses any that would do nothing for a prediction."""
    allowed = [f"data.{name}" for name in (*vars(ReadOptions()), "schema")]
    allowed += ["task", "train.outputs", *more]
    for key, _ in flatten(changes):
        if key not in allowed:
            raise InputError(f"predict takes no {key}: its settings are {', '.join(allowed)}")
    return Settings.of(stored, changes)


def model_name(best_round: int | None) -> str:
    return "the last model" if best_round is None else f"the best model, of round {best_round}"


def _with_a_row_each(outputs: Tensor, inputs: Tensor) -> Tensor:
    if len(inputs) == 1 and len(outputs) != 1:  # the model has squeezed its batch away
        return outputs[None]
    if len(outputs) != len(inputs):
        raise InputError(f"the model gives {len(outputs)} rows for {len(inputs)} examples")
    return outputs


def _check_finite(rows: Tensor, ids: pa.Array, examples: Unlabelled) -> None:
    if len(wrong := np.flatnonzero(~np.isfinite(rows.numpy()).all(1))):
        raise InputError(
            f"the model gives NaN or infinity for {examples.id_name} {ids[wrong[0]]} of "
            f"{examples.source.name}: check its values"
        )


def _in_units(rows: Tensor, schema: Schema | None) -> Any:
    """Undoes the target's scaling, and keeps only the digits that the model gave."""
    if schema is None or (target := schema.target) is None:
        return rows.numpy()
    values = rows.double().numpy() * target.scale + target.mean
    return values.round(_DIGITS - floor(log10(target.scale)))


def _numbered(name: str, rows: Any) -> dict[str, Any]:
    return {f"{name}_{n}" if rows.shape[1] > 1 else name: c for n, c in enumerate(rows.T)}
