"""A site with what its owner has asked for: noise on its data, and a mark in its updates."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from fl_chain.errors import InputError
from fl_chain.learning.leakage.noisy_site import (
    Budget,
    NoisySite,
)
from fl_chain.learning.sites import DatasetSite, Site
from fl_chain.protocol.parameters import Address
from fl_chain.simulation.settings import Settings
from fl_chain.simulation.workload import Workload
from fl_chain.watermark.key import Key, default_triggers
from fl_chain.watermark.marking import MarkingSite, key_shape


def budget_of(settings: Settings) -> Budget | None:
    given = settings.leakage
    if given.kappa is None:
        return None
    weights = None
    if given.weights is not None:
        try:
            is_file = isinstance(given.weights, str)
            values = np.load(given.weights, allow_pickle=False) if is_file else given.weights  # type: ignore[arg-type]
            weights = torch.from_numpy(np.array(values, np.float32))
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise InputError(
                f"leakage.weights must be numbers, or a .npy file of them: {error}"
            ) from None
        if not bool(((weights > 0) & weights.isfinite()).all()):
            raise InputError("leakage.weights must all be positive")
    return Budget(given.kappa, given.channel, weights, given.fresh, given.budget)


def noised(site: Site, settings: Settings, folder: Path | None) -> Site:
    if (budget := budget_of(settings)) is None:
        return site
    if not isinstance(site, DatasetSite):
        raise InputError("leakage.kappa cannot reach a Flower client's data")
    return NoisySite(site, budget, folder)


def new_key(workload: Workload, settings: Settings, owner: Address) -> Key:
    own = (site.examples for site in workload.sites if isinstance(site, DatasetSite))
    examples = workload.test if workload.test is not None else max(own, key=len, default=None)
    if workload.learner and workload.learner.objective is None and examples is not None:
        workload.learner.study(examples)
    shape, classes = key_shape(workload.learner, examples)
    convolves = any(tensor.ndim > 2 for tensor in workload.first.tensors.values())
    triggers = settings.watermark.triggers or default_triggers(classes)
    return Key(owner, shape, classes, triggers, "squares" if convolves else "specks")


def marking(
    site: Site, workload: Workload, settings: Settings, key: Key, bound: Callable[[], bytes | None]
) -> Site:
    given, learner = settings.watermark, workload.learner
    if learner is None:
        raise InputError("a watermark needs the model as a torch module")
    if given.method != "least-norm" and (settings.train.function or settings.flower.client):
        raise InputError(f"watermark.method={given.method} needs the built-in training")
    return MarkingSite(site, learner, key, bound, given.method, given.strength)
