"""The settings `stop.*`, which choose the best model and end a run early."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fl_chain.config.validation import Count, Section, builtin, none_by_name

_GOALS = {"loss": "min", "perplexity": "min"} | dict.fromkeys(
    ("accuracy", "auc", "r2", "balanced_accuracy", "average_precision", "recall"), "max"
)


def _score_name(value: object) -> object:
    name = re.sub("[ -]", "_", str(value).strip().lower())
    return name if name in _GOALS else value


class StopSettings(Section):
    """The score that the best model is chosen by, and how many models may follow the best."""

    patience: Annotated[Annotated[Count, Field(ge=1)] | None, BeforeValidator(none_by_name)] = None
    metric: Annotated[str | None, BeforeValidator(_score_name)] = None
    goal: Annotated[Literal["min", "max"] | None, builtin("min", "max")] = None

    @property
    def is_set(self) -> bool:
        return self.patience is not None or self.metric is not None

    @property
    def score(self) -> str:
        return self.metric or "loss"

    @property
    def own_score(self) -> str | None:
        """The score's name, if it is one that the user's own code gives."""
        return None if self.score in _GOALS else self.score

    @property
    def maximises(self) -> bool:
        return (self.goal or _GOALS[self.score]) == "max"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.own_score and not self.goal:
            raise ValueError(
                f"stop.metric={self.score} is none of {', '.join(_GOALS)}: if it is a score of "
                "your own, set stop.goal to min or max"
            )
        if self.goal and self.goal != _GOALS.get(self.score, self.goal):
            raise ValueError(f"stop.goal={self.goal} would choose the worst {self.score}")
        return self
