"""What a federation's tallies may ask."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Survey:
    """The start of the schema's questions: the hash of the list of columns, and its counts of
    numeric columns and of classes."""

    subject: bytes
    columns: int
    classes: int


@dataclass(frozen=True)
class Topics:
    """The kinds of question that a party's own file lists. It takes part in no other.

    With `scores`, each committed model is scored. `own_score` names the user's own score that is
    tallied with the others, and `patience` is the count of models that may follow the best.
    """

    survey: Survey | None = None
    scores: bool = False
    own_score: str | None = None
    patience: int | None = None

    def __bool__(self) -> bool:
        return self.scores or self.survey is not None
