"""`fl-chain leakage`: the bound on a simulation's first client, and other defences in its unit."""

import torch
from torch import Tensor

from fl_chain.errors import InputError
from fl_chain.learning.leakage.bounds import Spectrum, dp_sgd_kappa
from fl_chain.learning.leakage.channel import covariance_of
from fl_chain.learning.leakage.noisy_site import MAX_NOISED_PARAMETERS, as_tensors
from fl_chain.learning.sites import DatasetSite
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.training.workload import Workload, load_workload

_GRADIENTS = 256


def first_spectrum(settings: SimulationSettings) -> Spectrum:
    """The covariance spectrum of the first client's inputs, estimated as safely as its channel
    would."""
    return covariance_of(
        _first_data(load_workload(settings.without_validation()))[0].flatten(1)
    ).spectrum


def compare_defences(
    settings: SimulationSettings, noise_multiplier: float, keep: float
) -> dict[str, float]:
    """Bounds, for each defence, the nats about a whole batch that one step leaks at the first
    model.

    Without noise nothing bounds a gradient, so large batches and compression are shown with the
    same noise as DP-SGD, at the median clip.
    """
    workload, batch = load_workload(settings.without_validation()), settings.train.batch
    (inputs, targets), learner = _first_data(workload), workload.learner
    assert learner is not None
    module, objective = learner.load(workload.first), learner.objective
    if objective is None or workload.first.dimension > MAX_NOISED_PARAMETERS:
        raise InputError(
            f"this needs a built-in loss, and at most {MAX_NOISED_PARAMETERS:,} parameters"
        )
    rows = []
    for x, y in zip(inputs[:_GRADIENTS], targets[:_GRADIENTS], strict=True):
        loss = objective.loss(learner.outputs(module, x[None]), y[None])
        found = torch.autograd.grad(loss, learner.trainable, materialize_grads=True)
        rows.append(torch.cat([gradient.flatten().float().cpu() for gradient in found]))
    clip = float((gradients := torch.stack(rows)).norm(dim=1).median())
    one, on_sum = covariance_of(gradients).spectrum, (noise_multiplier * clip) ** 2
    on_mean = on_sum / batch**2
    figures = {
        f"DP-SGD, noise multiplier {noise_multiplier:g}": dp_sgd_kappa(batch, clip, on_sum),
        f"that noise on the mean gradient of {batch}, unclipped": one.averaged(batch).kappa(
            on_mean
        ),
        f"… of {8 * batch}": one.averaged(8 * batch).kappa(on_mean),
        f"… of {batch}, keeping {keep:.0%} of its coordinates": one.averaged(batch)
        .thinned(keep)
        .kappa(on_mean),
    }
    if kappa := settings.leakage.kappa:
        figures[f"input noise at κ = {kappa:g}, for all steps together"] = batch * kappa
    return figures


def _first_data(workload: Workload) -> tuple[Tensor, Tensor]:
    for site in workload.sites:
        if isinstance(site, DatasetSite) and len(site.examples):
            return as_tensors(site.examples)
    raise InputError("this needs datasets, which Flower clients keep to themselves")
