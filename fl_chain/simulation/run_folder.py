"""Writes a run's folder, and reads it back to resume. The summary is written last, and says how far
the run has come."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from fl_chain.chain import archive
from fl_chain.errors import InputError
from fl_chain.files import draft_of, publish_draft, write_draft, write_durably
from fl_chain.learning.data.schema import Schema
from fl_chain.protocol import codec
from fl_chain.protocol.base import WholeModel
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import ClientId
from fl_chain.runs import (
    BEST,
    BEST_TRAINED,
    MODEL,
    SCHEMA,
    SECRETS,
    SUMMARY,
    SUMMARY_FORMAT,
    TRAINED,
    committed_path,
    read_summary,
)
from fl_chain.scores import Scores
from fl_chain.simulation.aggregators import Aggregator, PlaintextAggregator
from fl_chain.simulation.federation import LocalFederation, Parties
from fl_chain.simulation.records import RoundRecord, best_of
from fl_chain.simulation.settings import SimulationSettings

_KEYS, _KEYS_FORMAT = f"{SECRETS}/keys.json", 1
_LOCK, _PREVIOUS = ".lock", "previous.safetensors"
# None of these changes what a round computes.
_FREE_TO_CHANGE = {"rounds", "train.device", "ray", "track", "stop.patience"}
_SETTLING = ("task", "train.loss", "train.outputs", "train.class_axis", "train.ignore_index")


@dataclass(frozen=True)
class Checkpoint:
    """A run as of its last committed round. `transactions` counts those on its chain, and
    `previous` is the model before, which version 1 did not keep. `memory` is a plaintext rule's,
    and `panel` a plaintext run's.
    """

    model: Model
    previous: Model | None
    records: list[RoundRecord]
    transactions: int
    memory: Memory
    best: Model | None
    panel: list[ClientId]


def check_usable(path: Path, resume: bool) -> None:
    """Refuses a folder that holds anything, except a run that is to be resumed."""
    names = {entry.name for entry in path.iterdir()} - {_LOCK} if path.is_dir() else set()
    if resume and SUMMARY in names:
        return
    if SUMMARY in names:
        raise InputError(f"{path} already exists and holds a run: resume it, or choose another")
    # A run that was killed before its first summary leaves these, and its lock.
    early = {archive.FILE_NAME, SECRETS, SCHEMA}
    early |= {draft_of(path / name).name for name in (*early, MODEL, TRAINED, SUMMARY)}
    if path.is_file() or names - (early if resume and (path / _LOCK).exists() else set()):
        raise InputError(f"{path} already exists and is not an empty folder: choose another")


class RunFolder:
    """Keeps a run's folder up to date, and locks it against other runs within a `with` block.

    `about` goes into the summary. It has the run's settings, and fingerprints of its data and first
    model, by which a resumed run is known to be the same one.
    """

    def __init__(self, path: Path, resume: bool, about: Mapping[str, Any]) -> None:
        self.path, self._resume, self._about = path, resume, dict(about)
        self._archive: archive.Archive | None = None
        self._transactions = 0
        self._saved: dict[str, Model] = {}

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.path / _LOCK)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"another run is writing to {self.path}") from None
        try:
            check_usable(self.path, self._resume)
        except InputError:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def checkpoint(self) -> Checkpoint | None:
        """Returns where an earlier run in this folder stopped, or None if there was none. Whatever
        it wrote after its last committed round is dropped."""
        if (summary := read_summary(self.path)) is None:
            return None
        self._check_same_run(summary)
        records, previous = list(map(RoundRecord.load, summary["rounds"])), None
        model = self._model(committed_path(self.path).name, summary["model_hash"], "last")
        if previous_hash := summary.get("previous_hash"):
            previous = self._model(_PREVIOUS, previous_hash, "before its last")
        best = None
        if chosen := summary.get("best"):
            name = BEST_TRAINED if model.is_partial else BEST
            best = self._model(name, chosen["model_hash"], "as its best")
        stored = summary.get("memory")
        memory = codec.loads(Memory, stored.encode()) if stored else Memory()
        if summary["transactions"]:
            archive.cut_chain(self.path, summary["transactions"])
        self._transactions = summary["transactions"]
        return Checkpoint(
            model, previous, records, self._transactions, memory, best, summary.get("panel") or []
        )

    def parties(self) -> Parties:
        """Loads the keys of an earlier run's parties."""
        try:
            keys = json.loads((self.path / _KEYS).read_bytes())
            if keys["format"] != _KEYS_FORMAT:
                raise ValueError(f"its format is {keys['format']}, so upgrade fl-chain")
            groups = (keys[name] for name in ("owner", "edges", "clients"))
            (owner,), *others = ([Identity(bytes.fromhex(k)) for k in g] for g in groups)
        except (OSError, ValueError, LookupError) as error:
            raise InputError(f"resuming needs the run's {_KEYS}: {error}") from None
        return Parties(owner, *others)

    def start(self, federation: LocalFederation | None, schema: Schema | None) -> None:
        """Stores what no round changes: the schema and the parties' keys."""
        if schema:
            write_durably(self.path / SCHEMA, schema.dumps().encode())
        self._about["contract"] = federation and federation.address
        if federation:
            parties = federation.parties
            groups = {"owner": [parties.owner], "edges": parties.edges, "clients": parties.clients}
            keys = {
                name: [key.signing_secret.hex() for key in group] for name, group in groups.items()
            }
            document = json.dumps({"format": _KEYS_FORMAT, **keys})
            (self.path / SECRETS).mkdir(mode=0o700, exist_ok=True)
            write_durably(self.path / _KEYS, document.encode(), private=True)
            self._archive = archive.Archive(self.path, federation.contract, self._transactions)

    def save_chain(self) -> int:
        """Stores the chain's new transactions, and returns the count of all that are stored."""
        return self._archive.update() if self._archive else 0

    def save(
        self,
        aggregator: Aggregator,
        records: Sequence[RoundRecord],
        best: Model | None,
        panel: Sequence[ClientId],
    ) -> None:
        """Stores the chain, the last two models, the best and the summary, so that the run can
        resume from here."""
        chosen = best_of(records)
        model, previous = aggregator.trajectory.model, aggregator.trajectory.previous
        document = {
            "format": SUMMARY_FORMAT,
            **(records[-1] if records else Scores()).score_fields(),
            "model_hash": model.hash.hex(),
            "previous_hash": previous and previous.hash.hex(),
            "threshold": records[-1].threshold if records else None,
            "best": chosen
            and {name: getattr(chosen, name) for name in ("round", "model_hash", "threshold")},
            "panel": list(panel) or None,
            "memory": codec.dumps(aggregator.memory).decode()
            if isinstance(aggregator, PlaintextAggregator)
            else None,
            "transactions": self.save_chain(),
            **self._about,
            "rounds": [{"round": record.round} | asdict(record) for record in records],
        }
        models = {TRAINED if model.is_partial else MODEL: model}
        models |= {_PREVIOUS: previous} if previous else {}
        if best and best is not self._saved.get(BEST):
            models[BEST_TRAINED if best.is_partial else BEST] = best
        self._saved = {}
        for name in (MODEL, BEST) * model.is_partial:
            (self.path / name).unlink(missing_ok=True)  # or it would pass for this round's
        for name, stored in models.items():
            write_draft(self.path / name, stored.data)
        write_durably(self.path / SUMMARY, (json.dumps(document, indent=2) + "\n").encode())
        for name in models:
            publish_draft(self.path / name)
        self._saved = {MODEL: model} | ({BEST: best} if best else {})

    def save_whole(self, join: Callable[[Model], WholeModel]) -> None:
        """Stores the saved models with their frozen base, which is too large for every round."""
        for name, model in self._saved.items():
            if model.is_partial:
                write_durably(self.path / name, *join(model).file())

    def _model(self, name: str, model_hash: str, when: str) -> Model:
        """Loads the model that the summary names from its file, or from that file's draft."""
        path = self.path / name
        for candidate in (path, draft_of(path)):  # a kill may have come between two renames
            model = Model(candidate.read_bytes() if candidate.exists() else b"")
            if model.hash.hex() == model_hash:
                if candidate != path:
                    publish_draft(path)
                return model
        raise InputError(f"{path} is not the model that the run committed {when}")

    def _check_same_run(self, summary: Mapping[str, Any]) -> None:
        """Refuses to resume a run that had other settings, other data or another first model."""
        new, defaults = self._about["settings"], SimulationSettings().continuing({}).flat()
        # An earlier release stored none of the settings that came after it.
        old = {key: defaults.get(key) for key in new} | summary["settings"]
        free = set(_FREE_TO_CHANGE)
        if "sizes" not in summary["settings"] and (old["invited"] or old["clients"]) == 5:
            old["hostile_clients"] = old["hostile_clients"] or 0  # version 1's default
        if old["privacy.epsilon"] and new["privacy.epsilon"]:  # the accounts carry over
            free.add("privacy.epsilon")
        if "train.outputs" not in summary["settings"]:  # version 1 guessed what these settle
            free |= {key for key in _SETTLING if old.get(key) in (None, "auto")}
        if old["train.schedule"]:
            free.add("train.horizon")
            horizon = old["train.horizon"] or old["rounds"]
            if new["train.horizon"] is None and new["rounds"] != horizon:
                raise InputError(
                    f"the schedule of the run in {self.path} spans {horizon} rounds: set "
                    f"train.horizon to {horizon} to keep it, or to {new['rounds']} to stretch it"
                )
        for key in sorted(old.keys() - free):
            if old.get(key) != new.get(key):
                raise InputError(
                    f"the run in {self.path} has {key}={old.get(key)}, not {new.get(key)}: a "
                    "resumed run may change only rounds, train.horizon, train.device, ray, track, "
                    "stop.patience and the size of a privacy.epsilon"
                )
        for part, digest in self._about["fingerprints"].items():
            if summary["fingerprints"].get(part, digest) != digest:
                raise InputError(f"the run in {self.path} had another {part}: start a new run")
        if len(summary["rounds"]) > new["rounds"]:
            raise InputError(f"the run in {self.path} has {len(summary['rounds'])} rounds already")
