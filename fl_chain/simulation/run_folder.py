"""The files that a run leaves: its model, its summary and its chain."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from itertools import count
from pathlib import Path

from fl_chain.chain.archive import Archive
from fl_chain.chain.contract import FederationContract
from fl_chain.errors import InputError
from fl_chain.protocol.model import Model
from fl_chain.simulation.records import RoundRecord

_FORMAT = 1


def fresh_path() -> Path:
    """A folder under `runs/`, named by the time, that does not exist yet."""
    stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path("runs", stamp if n == 1 else f"{stamp}-{n}") for n in count(1))
    return next(path for path in paths if not path.exists())


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not an empty folder: choose another")


class RunFolder:
    def __init__(self, path: Path, contract: FederationContract | None) -> None:
        check_unused(path)
        path.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._archive = contract and Archive(path, contract)

    def save(
        self, model: Model, records: Sequence[RoundRecord], summary: Mapping[str, object]
    ) -> None:
        if self._archive:
            self._archive.update()
        self._replace("model.safetensors", model.data)
        document = {
            "format": _FORMAT,
            "accuracy": records[-1].accuracy if records else None,
            "model_hash": model.hash.hex(),
            **summary,
            "rounds": [asdict(record) for record in records],
        }
        self._replace("summary.json", (json.dumps(document, indent=2) + "\n").encode())

    def _replace(self, name: str, data: bytes) -> None:
        """A kill leaves the old file or the new one, never a part."""
        draft = self._path / f".{name}.draft"
        draft.write_bytes(data)
        draft.replace(self._path / name)
