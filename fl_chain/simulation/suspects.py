"""A model under suspicion of carrying watermarks, and what a thief could do to a run's own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import Subset

from fl_chain.errors import InputError
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.examples import DatasetExamples
from fl_chain.learning.learner import Learner
from fl_chain.learning.models import MODELS
from fl_chain.learning.recipe import Recipe
from fl_chain.protocol.model import Model
from fl_chain.simulation.owners import findings, owners_in
from fl_chain.simulation.plugins import load_function
from fl_chain.simulation.run_paths import MODEL, stored_settings
from fl_chain.simulation.settings import Settings
from fl_chain.simulation.sources import Datasets, joined
from fl_chain.simulation.workload import prepare, sized
from fl_chain.watermark.removal import Thief
from fl_chain.watermark.verification import Predict

_THIEFS_SHARE = 0.1


def load_suspect(
    path: Path, architectures: Sequence[str], shape: Sequence[int], classes: int
) -> Predict:
    """The first of these architectures, or of the built-in ones, that the file's tensors fit."""
    try:
        tensors = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from None
    known = Datasets([], None, Schema(shape=tuple(shape), outputs=classes))
    for name in dict.fromkeys([*architectures, *MODELS]):
        make = MODELS.get(name) or load_function("--architecture", name, MODELS)
        with suppress(RuntimeError, InputError):
            module: nn.Module = sized(make, known, name in MODELS)()
            module.load_state_dict(tensors)
            return partial(Learner(module.requires_grad_(), Recipe()).outputs, module.eval())
    raise InputError(f"{path} fits no model that is known here: give --architecture or --predict")


def removal_study(
    folder: Path, model: Path | None, own: Sequence[Mapping[str, Any]]
) -> Iterator[dict[str, Any]]:
    """The thief has a tenth of the clients' data, and trains as they did but for `own`."""
    stored, (owners, bound) = stored_settings(folder), owners_in(folder)
    if "model" not in stored:
        raise InputError(
            "the study needs the run's model and data: make it with `fl-chain simulate`"
        )
    workload = prepare(Settings.of(stored, {"train.steps": None}, *own))
    if (learner := workload.learner) is None or not workload.datasets:
        raise InputError("the study needs datasets, which Flower clients keep to themselves")
    everything = joined(workload.datasets)
    order = np.random.default_rng(0).permutation(sum(map(len, workload.datasets)))
    taken: Any = torch.from_numpy(order[: max(int(_THIEFS_SHARE * len(order)), 2)])
    stolen = Model((model or folder / MODEL).read_bytes())
    thief = Thief(stolen, learner, DatasetExamples(Subset(everything, taken), "the thief's data"))
    for name, changed in thief.attempts(workload.first):
        marks = findings(owners, bound, partial(learner.outputs, learner.load(changed)))
        yield {
            "attempt": name,
            "trigger_accuracy": fmean(mark["hits"] / mark["triggers"] for mark in marks),
            "verified": sum(mark["verified"] for mark in marks),
            "owners": len(marks),
            "accuracy": workload.scores(changed, 0).accuracy,
        }
