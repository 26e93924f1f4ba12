"""`fl-chain watermark removal`: which of a run's marks survive a thief's changes to its model."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from fl_chain.errors import InputError
from fl_chain.model_files import read_model
from fl_chain.protocol.base import WholeModel
from fl_chain.runs import committed_path, stored_settings
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.simulation.watermarks import owners_in
from fl_chain.training.datasets import joined
from fl_chain.training.workload import load_workload, stored_schema
from fl_chain.watermark.removal import Thief
from fl_chain.watermark.verification import findings

_THIEFS_FRACTION = 0.1


def removal_study(
    folder: Path, model: Path | None, own: Sequence[Mapping[str, Any]]
) -> Iterator[dict[str, Any]]:
    """Gives a row for each attempt at removal. The thief has a tenth of the clients' data, and
    trains as they did, but for its `own` settings."""
    stored, (owners, bound) = stored_settings(folder), owners_in(folder)
    if "model" not in stored:
        raise InputError(
            "the study needs the run's model and data: make it with `fl-chain simulate`"
        )
    unbound = dict.fromkeys(["train.steps", "train.proximal", "train.schedule", "train.horizon"])
    settings = SimulationSettings.of(stored, unbound, *own).without_validation()
    workload = load_workload(settings, schema=stored_schema(folder))
    if (learner := workload.learner) is None or not workload.datasets:
        raise InputError("the study needs datasets, which Flower clients keep to themselves")
    everything = joined(workload.datasets)
    order = np.random.default_rng(0).permutation(sum(map(len, workload.datasets)))
    taken: Any = torch.from_numpy(order[: max(int(_THIEFS_FRACTION * len(order)), 2)])
    # A thief prunes and quantises the frozen base too.
    fresh = workload.whole(workload.first).in_one_piece()
    stolen = read_model(model or committed_path(folder))
    stolen = (stolen if isinstance(stolen, WholeModel) else workload.whole(stolen)).in_one_piece()
    thief = Thief(stolen, learner, learner.examples(Subset(everything, taken), "the thief's data"))
    for name, changed in thief.attempts(fresh):
        marks = findings(owners, bound, partial(learner.outputs, learner.load(changed)))
        yield {
            "attempt": name,
            "trigger_accuracy": fmean(mark["hits"] / mark["triggers"] for mark in marks),
            "verified": sum(mark["verified"] for mark in marks),
            "owners": len(marks),
            "accuracy": workload.scores(changed, 0).accuracy,
        }
