"""Adds to a site what its client has asked for: DP-SGD or noised data, and a watermark."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fl_chain.config.settings import FLOWER_IS_NOT_COVERED, Settings
from fl_chain.errors import InputError
from fl_chain.learning.leakage.accountant import Accountant
from fl_chain.learning.leakage.noisy_site import Budget, NoisySite
from fl_chain.learning.privacy.account import PrivacyAccount
from fl_chain.learning.privacy.private_site import PrivateSite
from fl_chain.learning.sites import DatasetSite, Site
from fl_chain.protocol.parameters import Address
from fl_chain.training.workload import Workload
from fl_chain.watermark import spread
from fl_chain.watermark.key import Key, default_triggers
from fl_chain.watermark.marking import MarkingSite, input_and_classes
from fl_chain.watermark.version1 import Version1Key


@dataclass(frozen=True)
class Marking:
    """A watermark for a site to embed. `bound_hash` returns the hash of the model from which its
    labels follow, or None until that model is committed."""

    key: Key
    bound_hash: Callable[[], bytes | None]


@dataclass(frozen=True)
class ProtectedSite:
    """A site with its protections on. `accountant` counts its leakage, if its data is noised.
    `private` is its DP-SGD, with the privacy account, if it has a privacy budget."""

    site: Site
    accountant: Accountant | None
    private: PrivateSite | None


def protect(
    site: Site,
    workload: Workload,
    settings: Settings,
    folder: Path | None,
    mark: Marking | None,
    privacy_account: Path | None = None,
) -> ProtectedSite:
    """Wraps a site in the noise that `privacy.*` or `leakage.*` asks for, and then in its mark.

    `folder` keeps the noised data and the leakage account, and the file `privacy_account` what
    DP-SGD has spent. Without them, nothing is stored.
    """
    accountant = None
    if private := _private_site(site, workload, settings, privacy_account):
        site = private
    if budget := budget_of(settings):
        if not isinstance(site, DatasetSite):
            raise InputError("leakage.kappa cannot reach a Flower client's data")
        site = NoisySite(site, budget, folder)
        accountant = site.accountant
    if mark:
        site = _marking_site(site, workload, settings, mark)
    return ProtectedSite(site, accountant, private)


def _marking_site(site: Site, workload: Workload, settings: Settings, mark: Marking) -> Site:
    learner, method = workload.learner, settings.watermark.method
    if learner is None:
        raise InputError("a watermark needs the model as a torch module")
    own_training = settings.train.function or settings.train.step or settings.flower.client
    if settings.watermark.changes_training and own_training:
        raise InputError(f"watermark.method={method} needs the built-in training")
    if method == "spread" and isinstance(mark.key, Version1Key):
        method = "least-norm"  # only hits count for such a key
    given = site, learner, mark.key, mark.bound_hash
    if method == "spread":
        return spread.SpreadSite(*given, settings.watermark.strength)
    return MarkingSite(*given, method, settings.watermark.strength)


def _private_site(
    site: Site, workload: Workload, settings: Settings, path: Path | None
) -> PrivateSite | None:
    given = settings.privacy
    if given.epsilon is None:
        if path and path.exists() and not given.declined:
            raise InputError(
                f"{path} is a privacy account, and training without noise would void its promise: "
                "set privacy.epsilon, to none if you mean that"
            )
        return None
    if not isinstance(site, DatasetSite):
        raise InputError(FLOWER_IS_NOT_COVERED)
    return PrivateSite(
        site,
        workload.first,
        PrivacyAccount(path, given.epsilon, given.delta),
        clip=given.clip,
        rounds=settings.rounds,
        chance=settings.thresholds.clients / settings.clients,
    )


def budget_of(settings: Settings) -> Budget | None:
    """The settings `leakage.*`, with their weights loaded; None if they ask for no noise."""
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


def new_key(workload: Workload, settings: Settings, owner: Address) -> Key:
    """Draws a watermark key whose triggers suit the workload's model and inputs."""
    own = (site.examples for site in workload.sites if isinstance(site, DatasetSite))
    examples = workload.test if workload.test is not None else max(own, key=len, default=None)
    if workload.learner and workload.learner.objective is None and examples is not None:
        workload.learner.infer_objective(examples)
    one, classes = input_and_classes(workload.learner, examples)
    if settings.watermark.method == "spread":
        triggers, pattern = spread.TRIGGERS, "signed-checks" if one.min() < 0 else "checks"
    else:
        convolves = any(t.ndim > 2 for t in workload.whole(workload.first).tensors.values())
        triggers, pattern = default_triggers(classes), "squares" if convolves else "specks"
    return Key(owner, tuple(one.shape), classes, settings.watermark.triggers or triggers, pattern)
