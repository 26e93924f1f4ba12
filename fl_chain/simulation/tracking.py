"""Logs each round's figures to TensorBoard or MLflow, for the setting `track`.

Each of the two is asked which round it has last, so a resumed run sends only what it lacks.
"""

import json
import logging
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from fl_chain.errors import InputError
from fl_chain.files import write_durably
from fl_chain.runs import fresh_path
from fl_chain.simulation.records import RoundRecord

logger = logging.getLogger(__name__)

_MLFLOW_RUN, _MLFLOW_RUN_FORMAT = "mlflow.json", 1


class _Tracker(Protocol):
    """Holds the figures of every round up to `last_round`. `note` tells the user where."""

    last_round: int
    note: str

    def log(self, step: int, figures: Mapping[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise InputError(
                f'track={name} needs that package: run pip install ".[{name}]" in a clone of '
                f"fl-chain, or pip install {name}"
            )


def figures_of(record: RoundRecord) -> dict[str, float]:
    """Names every number in a record, as in `loss` and `validation/auc`. A list of parties gives
    their count."""
    return dict(_numbers(asdict(record) | {"shares": None}, ""))


@contextmanager
def tracking(
    names: Sequence[str],
    folder: Path | None,
    settings: Mapping[str, Any],
    records: Sequence[RoundRecord],
    say: Callable[[str], None],
) -> Iterator[Callable[[], None]]:
    """Yields a function that brings each named tracker up to date with the run's growing list of
    `records`. A tracker that fails meanwhile does not stop the training."""
    trackers: dict[str, _Tracker] = {}

    def catch_up() -> None:
        for name, tracker in trackers.items():
            with _warning_of_failure(name):
                for record in (r for r in records if r.round > tracker.last_round):
                    tracker.log(record.round, figures_of(record))
                    tracker.last_round = record.round

    def close(error: object, *_: object) -> None:
        for name, tracker in trackers.items():
            with _warning_of_failure(name):
                tracker.close(failed=error is not None)

    with ExitStack() as stack:
        stack.push(close)
        for name in names:
            try:
                trackers[name] = (
                    _MLflow(folder, settings) if name == "mlflow" else _TensorBoard(folder)
                )
            except Exception as error:  # of many kinds, from each store's own library
                raise InputError(f"track={name} cannot start: {error}") from error
            say(trackers[name].note)
        catch_up()
        yield catch_up


class _TensorBoard:
    """Writes event files in the run's folder, or else in a new one under `runs/`."""

    def __init__(self, folder: Path | None) -> None:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        path = (folder or fresh_path()) / "tensorboard"
        files = map(str, path.glob("events.out.tfevents.*"))
        self.last_round = max((e.step for f in files for e in EventFileLoader(f).Load()), default=0)
        self.note = f"follow it with: tensorboard --logdir {shlex.quote(str(path))}"
        self._writer = EventFileWriter(str(path))

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        # One event, so that a kill leaves all of a round or none.
        values = [{"tag": name, "simple_value": value} for name, value in figures.items()]
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": values}))
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class _MLflow:
    """Logs to the store and the experiment that MLflow is set to use. The run's folder keeps the id
    of its MLflow run."""

    def __init__(self, folder: Path | None, settings: Mapping[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._client = mlflow.MlflowClient()
        if (run := self._earlier_run(folder)) is None:
            name = folder and folder.resolve().name
            with mlflow.start_run(run_name=name, nested=mlflow.active_run() is not None) as run:
                mlflow.log_params({_mlflow_key(k): v for k, v in settings.items() if v is not None})
            if folder:
                stored = {"format": _MLFLOW_RUN_FORMAT, "run_id": run.info.run_id}
                write_durably(folder / _MLFLOW_RUN, json.dumps(stored).encode())
        self._id, self.last_round = run.info.run_id, int(run.data.metrics.get("round", 0))
        self._client.update_run(self._id, status="RUNNING")
        self.note = f"logging to MLflow, as run {self._id}"

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(_mlflow_key(name), value, now, step) for name, value in figures.items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

    def _earlier_run(self, folder: Path | None) -> Any:
        """The MLflow run that the folder names. None if there is none, or this store lacks it."""
        from mlflow.exceptions import MlflowException

        if folder is None or not (path := folder / _MLFLOW_RUN).exists():
            return None
        stored = json.loads(path.read_bytes())
        if stored["format"] != _MLFLOW_RUN_FORMAT:
            raise ValueError(f"{path} has format {stored['format']}, so upgrade fl-chain")
        try:
            run = self._client.get_run(stored["run_id"])
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None


def _mlflow_key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


def _numbers(fields: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, prefix if name == "scores" else f"{prefix}{name}/")
        elif isinstance(value, list):
            yield f"{prefix}{name}", len(value)
        elif isinstance(value, int | float):
            yield f"{prefix}{name}", float(value)


@contextmanager
def _warning_of_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of many kinds, from each store's own library
        logger.warning(
            "%s failed, and gets what it lacks next round or on resuming: %s", name, error
        )
