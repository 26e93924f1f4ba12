"""What a model's outputs mean, and how they line up with the targets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor
from torch.nn import functional

from fl_chain.errors import InputError

IGNORED = -100  # the target that torch's losses skip, as for padding


@dataclass(frozen=True)
class Reading:
    """Says how outputs are read. The built-in losses, the scores and the predictions all use it."""

    # A score for each of several classes; one score for each yes-or-no answer; or a regression's.
    kind: Literal["classes", "yes-or-no", "values"]
    classes: int | None = None
    # Whether a classifier gives probabilities, and not logits.
    probabilities: bool = False
    # The outputs' axis of the classes: 1 or -1.
    axis: int = 1
    # Whether a target is a row with a value for each class, and not a class's number.
    one_hot: bool = False
    # The target that counts for nothing.
    ignored: int | None = None
    # 1 if each place in a sequence predicts the next place's target, as in a language model.
    shift: int = 0

    @staticmethod
    def from_record(record: Mapping[str, Any] | None) -> "Reading | None":
        """The reading in a model's file, given its `Layout.objective`; None if it has none."""
        if not record or "kind" not in record:
            return None
        try:
            return TypeAdapter(Reading).validate_python(record)
        except ValidationError:
            raise InputError("the model's objective cannot be read: upgrade fl-chain") from None

    def __str__(self) -> str:
        scores = "probabilities" if self.probabilities else "logits"
        text = {
            "classes": f"{scores} of {self.classes:,} classes" if self.classes else "",
            "yes-or-no": f"{scores} of yes-or-no answers",
            "values": "a regression's values",
        }[self.kind]
        text += ", on the last axis" * (self.axis == -1) + ", for the next token" * self.shift
        return text + f", ignoring the target {self.ignored}" * (
            self.ignored not in (None, IGNORED)
        )

    def shaped(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Gives outputs and targets the shapes and types that torch's losses need. It never
        broadcasts, as a column of outputs against a row of targets gives a wrong loss silently."""
        outputs = outputs.float() if outputs.element_size() < 4 else outputs
        targets = targets.to(outputs.device)
        if outputs.numel() == targets.numel():
            targets = targets.reshape(outputs.shape).to(outputs.dtype)
            return self._classes_second(outputs), self._classes_second(targets)
        outputs = self._classes_second(outputs)
        targets = targets.long().reshape(outputs.shape[:1] + outputs.shape[2:])
        if self.shift:
            targets = functional.pad(targets[:, self.shift :], (0, self.shift), value=IGNORED)
        return outputs, targets

    def logits(self, outputs: Tensor) -> Tensor:
        """Turns a classifier's outputs into logits, if they are probabilities."""
        if not self.probabilities:
            return outputs
        outputs = outputs.float() if outputs.element_size() < 4 else outputs
        return outputs.logit(1e-7) if self.kind == "yes-or-no" else outputs.clamp(min=1e-30).log()

    def check_shapes(self, outputs: Tensor, targets: Tensor) -> None:
        """Raises `InputError` unless the targets fit the outputs' shape."""
        if outputs.numel() == targets.numel():
            ours, theirs = _squeezed(outputs.shape), _squeezed(targets.shape)
            if ours == theirs or sorted(ours) != sorted(theirs):  # else its axes are swapped
                return
        elif self.kind == "classes" and self.axis in class_axes(outputs, targets):
            return
        raise misfit(outputs, targets)

    def check_values(self, outputs: Tensor, targets: Tensor) -> None:
        """Raises `InputError` unless the targets are valid classes for outputs such as these."""
        if self.kind == "yes-or-no":
            known = targets[self.counts(targets)]
            if not bool(((known >= 0) & (known <= 1)).all()):
                raise InputError(
                    "the model gives one score for each target, so the classes must be 0 and 1: "
                    "give a score for each class, or set task=regression or train.ignore_index"
                )
        if self.kind != "classes" or self.one_hot:
            return
        if targets.is_floating_point() and not bool((targets == targets.round()).all()):
            raise InputError("a class must be a whole number; a regression needs one output each")
        classes, count = targets.long(), outputs.shape[self.axis]
        low, high = map(int, classes.where(self.counts(classes), 0).aminmax())
        if low < 0 or high >= count:
            raise InputError(
                f"the data has the class {low if low < 0 else high}, but the model scores only "
                f"classes 0 to {count - 1}: if that marks no class, set train.ignore_index"
            )

    def counts(self, targets: Tensor) -> Tensor:
        """Tells for each target whether it counts, or is ignored."""
        if self.ignored is None:
            return torch.ones_like(targets, dtype=torch.bool)
        return targets != self.ignored

    def _classes_second(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(-1, 1) if self.axis == -1 else tensor


def class_axes(outputs: Tensor, targets: Tensor) -> list[int]:
    """Lists the outputs' axes, of 1 and -1, that could hold a score for each class of a target."""
    if outputs.ndim < 3:
        fits = outputs.ndim == 2 and len(outputs) == targets.numel()
        return [1] if fits else []
    shapes = {1: (len(outputs), *outputs.shape[2:]), -1: outputs.shape[:-1]}
    is_flat = targets.ndim == 2 and len(targets) == len(outputs)
    return [
        axis
        for axis, shape in shapes.items()
        if _squeezed(shape) == _squeezed(targets.shape)
        or (is_flat and outputs.numel() == outputs.shape[axis] * targets.numel())
    ]


def misfit(outputs: Tensor, targets: Tensor) -> InputError:
    return InputError(
        f"the model's outputs have shape {tuple(outputs.shape)}, which does not fit targets of "
        f"shape {tuple(targets.shape)}"
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
