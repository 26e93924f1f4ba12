"""The loss that a model is trained by, with the reading of its outputs."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from fl_chain.config.functions import name_of
from fl_chain.config.recipe import REGRESSION_LOSSES, Loss
from fl_chain.learning.calling import find_loss, one_number, scores_in
from fl_chain.learning.reading import IGNORED, Reading

_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
    "binary-cross-entropy": functional.binary_cross_entropy_with_logits,
}


@dataclass(frozen=True)
class Objective:
    """What a model is trained for.

    `function` is a built-in loss's name, "model" for the model's own loss, or the user's function.
    `reading` is None where only that loss knows what the outputs mean. The model takes the targets
    as its `label_argument`, if that is set. The loss is `guessed` if the targets' values chose it,
    and not the settings and the shapes alone.
    """

    function: Loss
    reading: Reading | None
    label_argument: str | None = None
    guessed: bool = False

    def __str__(self) -> str:
        if self.function == "model":
            loss = "the model's own loss"
        else:
            loss = name_of(bare(self.function) if callable(self.function) else self.function)
        if self.reading is None:
            return f"the loss is {loss}; for other scores, set train.evaluate"
        return f"the loss is {loss}; the outputs are {self.reading}"

    def record(self) -> dict[str, Any] | None:
        """What a model's file holds of this. None for the usual classifier, whose shapes say it
        all: cross-entropy on a logit for each class."""
        usual = Reading("classes", self.classes, ignored=IGNORED)
        if self.function == "cross-entropy" and self.reading == usual:
            return None
        loss = self.function if isinstance(self.function, str) else "custom"
        return {"loss": loss, **(asdict(self.reading) if self.reading else {})}

    @classmethod
    def from_record(cls, record: Mapping[str, Any] | None) -> "Objective | None":
        """The objective in a model's file, if it has one with a built-in loss."""
        reading = Reading.from_record(record)
        if not record or not reading:
            return None
        fitting = REGRESSION_LOSSES if reading.kind == "values" else [usual_loss(reading)]
        return cls(record["loss"], reading) if record.get("loss") in fitting else None

    @property
    def classes(self) -> int | None:
        """The count of classes, or None if the model is not known to classify."""
        return self.reading.classes if self.reading else None

    @property
    def binary(self) -> bool:
        return self.reading is not None and self.reading.kind == "yes-or-no"

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """Returns the loss of all that the model gave for a batch."""
        if self.reading and self._fits_targets:
            self.reading.check_shapes(scores := scores_in(outputs), targets)
            if self.reading.kind != "classes" or scores.numel() != targets.numel():
                self.check_values(scores, targets)
        return self.unchecked_loss(outputs, targets)

    def check_values(self, scores: Tensor, targets: Tensor) -> None:
        """Raises `InputError` for targets that a built-in loss would misread, or torch's fail on.
        Any other loss is the only judge of its targets."""
        reading = self.reading
        is_free = callable(self.function) and self.binary
        if reading and self._fits_targets and not is_free:
            reading.check_values(scores, targets)

    def unchecked_loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """Returns the loss for targets that have passed `check_values`. It does not branch on
        their values, so `torch.vmap` can take it."""
        function, reading = self.function, self.reading
        if isinstance(function, str):
            # The studies ask for the loss of bare scores, also of a model that has its own.
            are_scores = isinstance(outputs, Tensor) and outputs.ndim > 0
            if reading is None or (function == "model" and not are_scores):
                return one_number(find_loss(outputs), "the model")
            name = usual_loss(reading) if function == "model" else function
            return _built_in(name, reading, scores_in(outputs), targets)
        if is_torchs(function):
            outputs = scores_in(outputs)
            if reading:
                outputs, targets = reading.shaped(outputs, targets)
            elif isinstance(targets, Tensor) and outputs.numel() == targets.numel():
                targets = targets.reshape(outputs.shape)
        return one_number(function(outputs, targets), "train.loss")

    @property
    def _fits_targets(self) -> bool:
        """Whether outputs and targets are reshaped for the loss, and not passed on as they are."""
        return is_torchs(self.function) if callable(self.function) else self.function != "model"


def usual_loss(reading: Reading) -> str:
    """Names the built-in loss for outputs that are read in this way."""
    usual = {"classes": "cross-entropy", "yes-or-no": "binary-cross-entropy", "values": "mse"}
    return usual[reading.kind]


def is_torchs(loss: Loss) -> bool:
    """Whether this is one of torch's own losses, whose needs of shape and type are known."""
    return callable(loss) and name_of(bare(loss)).startswith(("torch.nn.", "torch._C."))


def option_of(loss: Callable[..., Any], name: str, default: Any = None) -> Any:
    """Returns what one of torch's losses, as a module or a `partial`, has for an option."""
    if isinstance(loss, partial):
        return loss.keywords.get(name, default)
    return getattr(loss, name, default)


def kind_of(loss: Callable[..., Any]) -> Any:
    """Returns the class of a loss that is a module, or else its function."""
    return type(loss) if isinstance(loss, nn.Module) else bare(loss)


def bare(loss: Callable[..., Any]) -> Callable[..., Any]:
    return loss.func if isinstance(loss, partial) else loss


def _built_in(name: str, reading: Reading, scores: Tensor, targets: Tensor) -> Tensor:
    scores, targets = reading.shaped(scores, targets)
    if reading.kind == "classes":
        is_rows = targets.is_floating_point()
        ignored = IGNORED if is_rows or reading.ignored is None else reading.ignored
        return functional.cross_entropy(reading.logits(scores), targets, ignore_index=ignored)
    function = functional.binary_cross_entropy if reading.probabilities else _ELEMENTWISE[name]
    if reading.ignored is None:
        return function(scores, targets)
    counted = targets != reading.ignored
    each = function(scores, targets.where(counted, 0), reduction="none")
    return each.where(counted, 0).sum() / counted.sum().clamp(min=1)
