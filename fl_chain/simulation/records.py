"""What a training run reports."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from fl_chain.simulation.result import RoundResult


@dataclass(frozen=True)
class RoundRecord:
    """One entry of `rounds`, in `Run` and in summary.json."""

    round: int
    accuracy: float | None
    flagged: list[int]
    rejected: list[int]
    absent: list[int]
    reasons: dict[int, str]
    named: list[int]
    gas: int
    seconds: dict[str, float]
    model_hash: str

    @classmethod
    def of(cls, result: RoundResult, accuracy: float | None, training: float) -> "RoundRecord":
        seconds = {"training": training, **result.seconds}
        return cls(
            round=result.round,
            accuracy=accuracy,
            flagged=result.flagged,
            rejected=result.rejected,
            absent=result.absent,
            reasons=result.reasons,
            named=result.named,
            gas=result.gas,
            seconds={phase: round(spent, 4) for phase, spent in seconds.items()},
            model_hash=result.model_hash,
        )


@dataclass(frozen=True)
class Run:
    """`accuracy` is the last round's, from 0 to 1; None without a test set."""

    accuracy: float | None
    model_hash: str
    attackers: list[int]
    folder: Path | None
    model: nn.Module = field(repr=False)
    rounds: list[RoundRecord] = field(repr=False)
