"""Shows a run on the terminal: a progress bar, and a line for each round."""

import logging
import shlex
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from fl_chain.config.functions import name_of
from fl_chain.protocol.draw import chance_of_more
from fl_chain.simulation.records import RoundRecord, Run, best_of
from fl_chain.simulation.result import list_by
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.simulation.watermarks import news_of_marks
from fl_chain.training.workload import Workload

logger = logging.getLogger(__name__)

_MOST_LISTED = 40


def _listed(indices: Sequence[int]) -> str:
    return ",".join(map(str, indices)) or "none"


class Display:
    """Prints a run's progress, unless it is not `visible`. The bar shows within a `with` block."""

    def __init__(self, settings: SimulationSettings, visible: bool) -> None:
        self._settings = settings
        # No markup and no wrapping: paths and reasons are shown as they are.
        self._console = Console(quiet=not visible, markup=False, highlight=False, emoji=False)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not (visible and self._console.is_terminal),
        )
        self._task = self._bar.add_task("training", total=settings.rounds)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def start(self, contract: str | None, workload: Workload, attackers: Sequence[int]) -> None:
        """Prints what is about to run: the task, the parties and the attackers."""
        settings, counts = self._settings, self._settings.thresholds
        for note in workload.notes:
            self.print(note)
        for warning in workload.warnings:
            (logger.warning if self._console.quiet else self.print)(warning)
        if (schema := workload.schema) and schema.label:
            task = f"{len(schema.classes)} classes" if schema.classes else "a regression"
            self.print(f"predicting {schema.label} ({task}) from {len(schema.columns)} columns")
        self.print(
            f"{settings.clients:,} enrolled, drawn to "
            * (settings.clients > counts.clients)
            + f"{counts.clients} clients (f={counts.hostile}), rule {name_of(settings.rule)}, "
            f"{workload.first.dimension:,} parameters"
        )
        edges = f"{counts.edges} edges (t={counts.colluding}, e={counts.faulty})"
        self.print(f"{edges}, contract {contract}" if contract else "in plaintext, with no chain")
        if settings.validation and not workload.flower:
            self.print(
                f"each site keeps {settings.validation:.0%} of its examples back to validate"
            )
        if attackers:
            attack = name_of(settings.attack.name)
            risk = chance_of_more(settings.clients, len(attackers), counts.clients, counts.hostile)
            beyond = f" (more than f={counts.hostile}{f' in {risk:.1%} of rounds' * (risk < 1)})"
            listed = _listed(attackers) if len(attackers) <= _MOST_LISTED else f"({len(attackers)})"
            self.print(f"attackers {listed}: {attack}{beyond * (risk >= 0.0005)}")

    def working(self, rounds_done: int, trained: float) -> None:
        """Moves the bar. `trained` is the fraction of this round's clients that have trained."""
        self._bar.update(self._task, completed=rounds_done + trained / 2)

    def round(self, record: RoundRecord) -> None:
        """Prints a round's line."""
        total = self._settings.rounds
        parts = [f"round {record.round:>{len(str(total))}}/{total}"]
        parts += record.shown()
        if record.backdoor is not None:
            parts.append(f"backdoor {record.backdoor:6.2%}")
        if record.mark_p_value is not None:
            parts.append(f"triggers {record.trigger_accuracy:.0%}  p {record.mark_p_value:.0e}")
        if record.leakage is not None:
            parts.append(f"leakage {record.leakage:.3g} nats")
        if record.epsilon is not None:
            parts.append(f"epsilon {record.epsilon:.2f}")
        parts.append(f"flagged {_listed(record.flagged)}")
        if record.capped:
            parts.append(f"capped {_listed(record.capped)} (by the crowd floor)")
        if record.filtering != "full":
            parts.append(f"filtering {record.filtering}")
        if record.named:
            parts.append(f"edges named {_listed(record.named)}")
        if record.gas:
            parts.append(f"gas {record.gas:,}")
        parts.append(f"model {record.model_hash[:12]}")
        self.print("  ".join(parts) + list_by(record.reasons))
        if self._settings.validation:
            self.print(f"  validation: {record.validation or 'too few sites answered'}")
        if news := news_of_marks(record, total):
            self.print(news)

    def finish(self, run: Run) -> None:
        """Prints the final scores, and where the run is saved."""
        self.print("final " + ", ".join([*run.shown(), f"model {run.model_hash}"]))
        if len(run.rounds) < self._settings.rounds:
            stop = self._settings.stop
            self.print(
                f"stopped early: by {stop.score}, too few sites preferred the last {stop.patience}"
            )
        if best := best_of(run.rounds):
            tested = "".join(f", {score}" for score in best.shown())
            self.print(f"best by validation: round {best.round}{tested}")
            if best is run.rounds[-1]:
                self.print("the last model is the best, so more rounds may give a better one")
        if run.owners:
            verified = sum(owner["verified"] for owner in run.owners)
            self.print(f"{verified} of {len(run.owners)} watermarks verify")
        if run.folder:
            self.print(f"saved in {run.folder}")
            if self._settings.private:
                self.print(f"see it with: fl-chain explore {shlex.quote(str(run.folder))}")

    def print(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)
