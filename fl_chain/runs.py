"""Finding a run folder, and reading its summary. Loads nothing heavy."""

import json
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from fl_chain.errors import InputError
from fl_chain.files import draft_of

MODEL, SECRETS = "model.safetensors", "secrets"
# The committed model, where that leaves out frozen or tied tensors. `MODEL` then has them all.
TRAINED = "trained.safetensors"
# The model that validation chose: whole, and as it was committed where that is another file.
BEST, BEST_TRAINED = "best.safetensors", "best.trained.safetensors"
SUMMARY, SUMMARY_FORMAT = "summary.json", 1
# What a deployed client saves in place of a summary, and the settings that it keeps there.
OUTPUT = "output.json"
FOR_PREDICTING = ("model", "seed", "task", "train.loss", "train.outputs")
SCHEMA = "schema.json"


def fresh_path() -> Path:
    """A folder under `runs/`, named by the time, that does not exist yet."""
    stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path("runs", stamp if n == 1 else f"{stamp}-{n}") for n in count(1))
    return next(path for path in paths if not path.exists())


def latest_path() -> Path:
    """The folder under `runs/` whose summary was written last."""
    summaries = sorted(Path("runs").glob(f"*/{SUMMARY}"), key=lambda path: path.stat().st_mtime)
    if not summaries:
        raise InputError("there is no run under runs/ to resume: name its folder with --out")
    return summaries[-1].parent


def committed_path(folder: Path) -> Path:
    """The file whose bytes a run committed last. A kill may have left only its draft."""
    trained = folder / TRAINED
    return trained if trained.exists() or draft_of(trained).exists() else folder / MODEL


def whole_path(folder: Path) -> Path:
    """The file with all of a run's model. Refuses a run that has yet to write it."""
    if (folder / TRAINED).exists() and not (folder / MODEL).exists():
        raise InputError(f"the run in {folder} writes {MODEL} when it ends: wait, or resume it")
    return folder / MODEL


def output_beside(model: Path) -> Path:
    """The folder for the rest of a client's output, where its final model is the file `model`."""
    return model.with_name(f"{model.name}.fl-chain")


def read_summary(folder: Path, name: str = SUMMARY) -> dict[str, Any] | None:
    """A run's summary, or None if the folder has none. Refuses one of another format."""
    if not (path := folder / name).exists():
        return None
    try:
        summary: dict[str, Any] = json.loads(path.read_bytes())
        if summary["format"] != SUMMARY_FORMAT:
            raise ValueError(f"its format is {summary['format']}, so upgrade fl-chain")
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot read {path} as a run's summary: {error}") from error
    return summary


def stored_settings(folder: Path) -> dict[str, Any]:
    """The settings in a run's summary, so that a resumed run need not repeat them."""
    return dict((read_summary(folder) or {}).get("settings", {}))
