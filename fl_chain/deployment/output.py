"""Saves what a client takes home when its federation stops: all that `fl-chain predict` needs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_chain import runs
from fl_chain.config.functions import is_reference
from fl_chain.config.settings import Settings
from fl_chain.errors import InputError
from fl_chain.files import write_durably
from fl_chain.learning.data.schema import Schema
from fl_chain.protocol.base import WholeModel

_FROM_VALIDATION = ("threshold", "best", "validation")


def check_output(out: Path) -> None:
    """Refuses a place where `save_output` could not write, or would overwrite other files."""
    if not out.parent.is_dir():
        raise InputError(f"there is no folder {out.parent} to save the model in")
    _, folder = _places(out)
    if folder.is_file() or (any(folder.glob("[!.]*")) and not _is_an_output(folder)):
        raise InputError(
            f"{folder} holds something else: give --out a new or empty folder, or a file's name"
        )


def save_output(
    out: Path,
    *,
    final: WholeModel,
    best: WholeModel | None,
    schema: Schema | None,
    settings: Settings,
    summary: Mapping[str, Any],
) -> None:
    """Writes the models, the schema and `output.json`. `out` is a folder for them all, or else the
    final model's file, and the rest goes in a folder beside it.

    `summary` has the final model's `threshold`, `validation` in any form that JSON holds, and, if
    there is a `best` model, `best`: its `round` and `threshold`. Any of them may be left out.
    """
    if (best is None) != (summary.get("best") is None):
        raise ValueError("a best model and its entry in the summary go together")
    check_output(out)
    model, folder = _places(out)
    document = {
        "format": runs.SUMMARY_FORMAT,
        "model_hash": final.hash.hex(),
        **{key: summary.get(key) for key in _FROM_VALIDATION},
        "best": best and {**summary["best"], "model_hash": best.hash.hex()},
        "settings": _portable(settings),
    }
    folder.mkdir(exist_ok=True)
    # This comes first, so that after a kill the folder is known to be ours. The final model comes
    # last: while either model's hash differs from this file's, `predict` refuses it.
    write_durably(folder / runs.OUTPUT, (json.dumps(document, indent=2) + "\n").encode())
    for name, parts in (
        (runs.SCHEMA, schema and [schema.dumps().encode()]),
        (runs.BEST, best and best.file()),
    ):
        write_durably(folder / name, *parts) if parts else (folder / name).unlink(missing_ok=True)
    write_durably(model, *final.file())


def _places(out: Path) -> tuple[Path, Path]:
    """The final model's file, and the folder for the rest."""
    is_folder = out.is_dir() or not (out.suffix or out.exists())
    return (out / runs.MODEL, out) if is_folder else (out, runs.output_beside(out))


def _is_an_output(folder: Path) -> bool:
    try:
        return "model_hash" in (runs.read_summary(folder, runs.OUTPUT) or {})
    except InputError:
        return False


def _portable(settings: Settings) -> dict[str, Any]:
    """The settings that predicting needs, with code named by its file alone, not by its folder."""
    flat = settings.flat()
    if settings.flower.client and not is_reference(settings.model):
        del flat["model"]  # Flower clients bring their own
    kept = {key: flat[key] for key in runs.FOR_PREDICTING if key in flat}
    return {key: Path(v).name if isinstance(v, str) else v for key, v in kept.items()}
