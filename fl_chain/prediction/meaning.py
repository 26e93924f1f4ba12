"""Settles what a trained model's outputs mean, also where its file does not say."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from fl_chain.config.settings import Settings
from fl_chain.errors import InputError
from fl_chain.learning import evidence
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.reading import Reading


@dataclass(frozen=True)
class Meaning:
    """What is known of a model's outputs. The `reading` that it was trained by settles all.

    A model's file has none if it is the usual classifier's, of version 1, or trained by the user's
    own code. Then the other fields count, which are the settings of the same names.
    """

    reading: Reading | None = None
    task: str = "auto"
    loss: str | None = None
    outputs: str | None = None

    @classmethod
    def of(cls, reading: Reading | None, settings: Settings) -> Self:
        loss = settings.train.loss if isinstance(settings.train.loss, str) else None
        return cls(reading, settings.known_task, loss, settings.train.outputs)

    def reading_of(self, trial: Tensor, schema: Schema | None) -> Reading:
        """Says how to read outputs such as those of a `trial`, which has its gradients' graph.
        Refuses any but a row for each example that fits the `schema`."""
        if trial.ndim > 2 and trial[0].numel() not in trial.shape[1:]:
            raise InputError(
                f"the model gives outputs of shape {tuple(trial.shape[1:])} for each example, and "
                "predict writes only classes or a row of values: call the model yourself"
            )
        rows = trial.reshape(len(trial), -1)
        reading, width = self.reading or self._unrecorded(rows, schema), rows.shape[1]
        if reading.kind == "classes" and width != (reading.classes or width):
            raise InputError(f"the model gives {width} scores, but has {reading.classes} classes")
        if schema and schema.classes:
            count = {"classes": width, "yes-or-no": 2 * width, "values": 0}[reading.kind]
            if count != len(schema.classes) or (reading.kind != "classes" and width > 1):
                raise InputError(
                    f"the model's {width} outputs do not fit the schema's {len(schema.classes)} "
                    "classes"
                )
        elif schema and schema.target and reading.kind != "values":
            raise InputError("the model is a classifier, but the schema is a regression's")
        return reading

    def _unrecorded(self, rows: Tensor, schema: Schema | None) -> Reading:
        task = ("classification" if schema.classes else "regression") if schema else self.task
        if task == "auto":
            raise InputError(
                "nothing says whether this model gives classes or values: set task to "
                "classification or regression"
            )
        if task == "regression":
            return Reading("values")
        if rows.shape[1] == 1 or self.loss == "binary-cross-entropy":
            return Reading("yes-or-no", 2, self._are_probabilities(rows, add_up=False))
        return Reading("classes", rows.shape[1], self._are_probabilities(rows, add_up=True))

    def _are_probabilities(self, rows: Tensor, add_up: bool) -> bool:
        if self.outputs:
            return self.outputs == "probabilities"
        if not (evidence.in_unit(rows) and evidence.follows_activation(rows)):
            return False
        if evidence.last_activation(rows) and (not add_up or evidence.adds_to_one(rows, 1)):
            return True
        raise InputError("the model's outputs could be logits or probabilities: set train.outputs")
