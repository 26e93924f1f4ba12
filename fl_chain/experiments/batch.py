"""Plays many runs side by side. Each finished one is a line in `runs.jsonl`, so a batch resumes."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import torch
from rich.console import Console
from rich.progress import Progress
from threadpoolctl import threadpool_limits

from fl_chain.errors import InputError, RoundFailed
from fl_chain.protocol.parameters import ClientId
from fl_chain.scores import Scores
from fl_chain.simulation.ray_cluster import connected
from fl_chain.simulation.records import Run
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.simulation.training_run import Options, check, simulate_from

RESULTS = "runs.jsonl"
_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Metrics(Scores):
    """One run in brief. Rates and weight fractions are means over its rounds; docs/lab.md lists the
    fields."""

    backdoor: float | None = None
    trigger_accuracy: float | None = None
    hostile_weight: float | None = None
    hostile_flagged: float | None = None
    honest_flagged: float | None = None
    weakened: float | None = None
    gas: float | None = None
    seconds: float | None = None
    error: str | None = None
    curve: list[float] = field(default_factory=list)

    def columns(self) -> dict[str, float | str | None]:
        """Names its figures as a table does. A user's own score NAME is `metrics.NAME`."""
        fields = self.score_fields() | asdict(self)
        known = {k: v for k, v in fields.items() if k not in ("curve", "metrics")}
        return known | {f"metrics.{name}": value for name, value in self.metrics.items()}

    @classmethod
    def of(cls, run: Run) -> "Metrics":
        rounds, hostile = run.rounds, set(run.attackers)

        def flagged(group: set[ClientId]) -> float | None:
            chances = sum(len(group.intersection(r.invited) - set(r.absent)) for r in rounds)
            return sum(len(group & set(r.flagged)) for r in rounds) / chances if chances else None

        weights = [
            sum(s for c, s in zip(r.invited, r.shares, strict=True) if c in hostile)
            for r in rounds
            if r.shares
        ]
        return cls(
            **run.score_fields(),
            backdoor=rounds[-1].backdoor,
            trigger_accuracy=rounds[-1].trigger_accuracy,
            hostile_weight=fmean(weights) if weights and hostile else None,
            hostile_flagged=flagged(hostile),
            honest_flagged=flagged(set(map(ClientId, range(run.clients))) - hostile),
            weakened=fmean(r.filtering != "full" for r in rounds),
            gas=fmean(r.gas for r in rounds) or None,
            seconds=sum(sum(r.seconds.values()) for r in rounds),
            curve=[r.accuracy for r in rounds if r.accuracy is not None],
        )


def run_all(
    runs: Sequence[SimulationSettings], folder: Path, jobs: int | None = None, curves: bool = False
) -> list[Metrics]:
    """Returns each run's metrics, and plays only those that the folder has no result for. With
    `curves`, it tests after every round."""
    address = runs[0].ray if runs else None
    runs = [settings.model_copy(update={"ray": None}) for settings in runs]
    for settings in runs:
        if settings.track:
            raise InputError("track follows a single run, and these go to a table: set track=none")
        check(settings, Options())
    path = folder / RESULTS
    if folder.exists() and not path.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} holds something else: choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    stored = list(_read(path))
    if any(_is_of_version_1(key) for key, _ in stored):
        runs = [settings.continuing({}) for settings in runs]
    known = {
        key.continuing({}) if _is_of_version_1(key) else key: metrics
        for key, metrics in stored
        if _serves(metrics, key, curves)
    }
    missing = list(dict.fromkeys(settings for settings in runs if settings not in known))

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(f"{len(missing)} of {len(runs)} runs to go", total=len(missing))
        for settings, metrics, lasting in (
            _play_on(address, missing, curves) if address else _play_all(missing, jobs, curves)
        ):
            known[settings] = metrics
            if lasting:
                entry = {"format": _FORMAT, "settings": settings.model_dump(), **asdict(metrics)}
                with path.open("a", encoding="utf-8") as journal:
                    journal.write(json.dumps(entry) + "\n")
            bar.advance(task)
    return [known[settings] for settings in runs]


def _is_of_version_1(stored: SimulationSettings) -> bool:
    return "server" not in stored.model_fields_set


def _serves(metrics: Metrics, settings: SimulationSettings, curves: bool) -> bool:
    """Whether a stored result will do, or the run must be played again for its curve."""
    return not curves or bool(metrics.error) or len(metrics.curve) == settings.rounds


def _read(path: Path) -> Iterator[tuple[SimulationSettings, Metrics]]:
    path.touch()
    whole, newline, _ = path.read_bytes().rpartition(b"\n")
    os.truncate(path, len(whole + newline))  # a kill may have cut the last line short
    for number, line in enumerate(whole.splitlines(), 1):
        try:
            entry = json.loads(line)
            if (version := entry.pop("format")) != _FORMAT:
                raise ValueError(f"its format is {version}, so upgrade fl-chain")
            yield SimulationSettings.of(entry.pop("settings")), Metrics(**entry)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"cannot read line {number} of {path}: {error}") from error


def _play_all(
    runs: Sequence[SimulationSettings], jobs: int | None, curves: bool
) -> Iterator[tuple[SimulationSettings, Metrics, bool]]:
    if not runs:
        return
    workers = min(jobs or _cores(), len(runs))
    pool = ProcessPoolExecutor(workers, get_context("spawn"), initializer=_use_one_thread)
    try:
        futures = {pool.submit(_play, settings, curves): settings for settings in runs}
        for future in as_completed(futures):
            yield futures[future], *future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _play_on(
    address: str, runs: Sequence[SimulationSettings], curves: bool
) -> Iterator[tuple[SimulationSettings, Metrics, bool]]:
    """Plays the runs on a Ray cluster, each as one task."""
    with connected(address) as ray:
        remote = ray.remote(max_retries=5)(_play_alone)
        waiting = {remote.remote(settings, curves): settings for settings in runs}
        while waiting:
            (done,), _ = ray.wait(list(waiting))
            yield waiting.pop(done), *ray.get(done)


def _play_alone(settings: SimulationSettings, curves: bool) -> tuple[Metrics, bool]:
    _use_one_thread()
    return _play(settings, curves)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _use_one_thread() -> None:
    """Limits a worker to one thread, so that a run's model does not depend on how many run."""
    torch.set_num_threads(1)
    threadpool_limits(1)


def _play(settings: SimulationSettings, curves: bool) -> tuple[Metrics, bool]:
    """Plays one run, and says whether to store its outcome. That of bad input is not stored, as the
    input may be mended before the next try."""
    try:
        run = simulate_from(settings, Options(progress=False, test_every_round=curves))
    except (RoundFailed, InputError) as error:
        return Metrics(error=str(error)), isinstance(error, RoundFailed)
    return Metrics.of(run), True
