"""The records that a training run returns: one for each round, and one for the whole run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from fl_chain.learning.data.schema import Schema
from fl_chain.prediction.meaning import Meaning
from fl_chain.prediction.predictor import Predictor, model_name, predict_in_memory
from fl_chain.protocol.parameters import ClientId
from fl_chain.scores import Scores
from fl_chain.simulation.result import RoundResult
from fl_chain.tallies.validation import Validation


@dataclass(frozen=True, kw_only=True)
class RoundRecord(Scores):
    """Says what happened in one round, and how its model scored. It is an entry of `rounds`, in
    `Run` and in summary.json; docs/simulation.md describes each field."""

    round: int
    backdoor: float | None = None
    trigger_accuracy: float | None = None
    mark_p_value: float | None = None
    leakage: float | None = None
    epsilon: float | None = None
    validation: Validation | None = None
    invited: list[ClientId] = field(repr=False)
    flagged: list[ClientId]
    capped: list[ClientId] = field(default_factory=list)
    rejected: list[ClientId] = field(default_factory=list)
    absent: list[ClientId]
    reasons: dict[ClientId, str]
    named: list[int] = field(default_factory=list)
    shares: list[float] | None = field(repr=False)
    filtering: str
    gas: int = 0
    seconds: dict[str, float]
    model_hash: str

    @classmethod
    def load(cls, entry: Mapping[str, Any]) -> "RoundRecord":
        """Reads a record from its entry in summary.json."""
        reasons = {int(client): why for client, why in entry["reasons"].items()}
        validation = Validation.load(entry["validation"]) if entry.get("validation") else None
        return cls(**{**entry, "reasons": reasons, "validation": validation})

    @property
    def threshold(self) -> float | None:
        """The threshold that validation chose for this round's model, if any."""
        return self.validation.threshold if self.validation else None

    @classmethod
    def of(cls, result: RoundResult) -> "RoundRecord":
        """Makes the record of a round that the protocol played, as yet without scores."""
        return cls(
            round=result.round,
            invited=result.invited,
            flagged=result.flagged,
            capped=result.capped,
            rejected=result.rejected,
            absent=result.absent,
            reasons=result.reasons,
            named=result.named,
            shares=result.shares.tolist(),
            filtering=result.filtering,
            gas=result.gas,
            seconds=result.seconds,
            model_hash=result.model_hash,
        )


def best_of(records: Sequence[RoundRecord]) -> RoundRecord | None:
    """The round of the model that validation chose."""
    return next((r for r in reversed(records) if r.validation and r.validation.is_best), None)


@dataclass(frozen=True, kw_only=True)
class Run(Scores):
    """The result of `simulate`: the final model, its scores and each round's record.

    The scores are None without a test set. `model` is a torch module or, for Flower clients without
    one, their arrays: by name if they have names, or else as a list. `best_model` is the one that
    validation chose, in the same form. Each has its own threshold, if one was chosen.
    """

    model_hash: str
    attackers: list[ClientId]
    owners: list[dict[str, Any]] = field(repr=False)
    clients: int
    folder: Path | None
    model: Any = field(repr=False)
    schema: Schema | None = field(repr=False)
    rounds: list[RoundRecord] = field(repr=False)
    threshold: float | None = None
    best_model: Any = field(default=None, repr=False)
    best_round: int | None = None
    best_threshold: float | None = None
    _meaning: Meaning = field(default=Meaning(), repr=False)

    def predict(self, examples: Any, *, last: bool = False, **settings: Any) -> pa.Table:
        """Predicts for a file, a folder of images, a table or an array, as `fl-chain predict` does.
        It takes the best model, unless there is none or the `last` one is asked for."""
        if last or self.best_model is None:
            module, threshold, name = self.model, self.threshold, model_name(None)
        else:
            module, threshold = self.best_model, self.best_threshold
            name = model_name(self.best_round)
        predictor = Predictor(module, self._meaning, threshold, name)
        return predict_in_memory(predictor, self.schema, examples, settings)
