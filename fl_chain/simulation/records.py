"""What a training run reports."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from fl_chain.simulation.result import RoundResult


@dataclass(frozen=True, kw_only=True)
class RoundRecord:
    """One entry of `rounds`, in `Run` and in summary.json; docs/simulation.md describes it."""

    round: int
    accuracy: float | None = None
    backdoor: float | None = None
    flagged: list[int]
    rejected: list[int] = field(default_factory=list)
    absent: list[int]
    reasons: dict[int, str]
    named: list[int] = field(default_factory=list)
    shares: list[float] | None = field(repr=False)
    filtering: str
    gas: int = 0
    seconds: dict[str, float]
    model_hash: str

    @classmethod
    def of(cls, result: RoundResult) -> "RoundRecord":
        return cls(
            round=result.round,
            flagged=result.flagged,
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


@dataclass(frozen=True)
class Run:
    """`accuracy` is the last round's, from 0 to 1; None without a test set."""

    accuracy: float | None
    model_hash: str
    attackers: list[int]
    folder: Path | None
    model: nn.Module = field(repr=False)
    rounds: list[RoundRecord] = field(repr=False)
