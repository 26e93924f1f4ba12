"""Turns the settings `model` and `data.*` into a model and the clients' datasets."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, Subset

from fl_chain.errors import InputError
from fl_chain.learning.examples import DatasetExamples, read_all
from fl_chain.learning.idx import load_idx_folder, mnist_folder
from fl_chain.learning.models import MODELS
from fl_chain.learning.splits import SPLITS
from fl_chain.simulation.plugins import load_function
from fl_chain.simulation.settings import Settings

Data = Dataset[Any]


def prepare(settings: Settings) -> tuple[Callable[[], nn.Module], list[Data], Data]:
    """A maker of the model, each client's dataset, and the test set."""
    own_model = None
    if settings.model not in MODELS:
        own_model = load_function("model", settings.model, MODELS)
    train, test = _load(settings.data.source)
    examples = DatasetExamples(train, "the training set")
    if len(examples) < settings.clients:
        raise InputError(
            f"{len(examples)} training examples are too few for {settings.clients} clients"
        )
    labels = torch.cat([classes for _, classes in read_all(examples)]).numpy()

    rng = np.random.default_rng([settings.seed, 1])
    kind, _, skew = settings.data.split.partition(":")
    parts = SPLITS[kind](labels, settings.clients, float(skew or 0), rng)
    indices: list[Any] = [torch.from_numpy(part) for part in parts]

    shape = examples.batch(torch.arange(1))[0].shape[1:]
    make_model = own_model or partial(MODELS[settings.model], shape, int(labels.max()) + 1)
    return make_model, [Subset(train, part) for part in indices], test


def _load(source: str) -> tuple[Data, Data]:
    if source == "mnist":
        return load_idx_folder(mnist_folder())
    if source and (folder := Path(source).expanduser()).is_dir():
        return load_idx_folder(folder)
    loaded = load_function("data.source", source, ["mnist", "a folder of IDX files"])()
    if not isinstance(loaded, tuple | list) or len(loaded) != 2:
        raise InputError(f"{source} must return two datasets: (train, test)")
    return loaded[0], loaded[1]
