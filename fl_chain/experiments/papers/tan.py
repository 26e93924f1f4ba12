"""Tests Tan et al.'s claims: how the error of a reconstruction depends on κ and on the number of
uses of the data, and how accuracy compares with DP-SGD's."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fl_chain.errors import InputError
from fl_chain.experiments import charts
from fl_chain.experiments.batch import run_all
from fl_chain.experiments.reconstruction import Attempt, Victim
from fl_chain.learning.leakage.channel import Channel
from fl_chain.learning.leakage.noisy_site import Budget
from fl_chain.simulation.settings import SimulationSettings

SET_UP = {"private": False, "server.momentum": 0, "rounds": 10}
KAPPAS = {"natural": (1, 2, 5, 15, 50), "white": (5, 10, 15, 50, 150)}
USES = (1, 2, 5, 20, 100)
NOISE_MULTIPLIERS = (0.1, 0.5, 1.0)
_EXAMPLES, _CLIP = 500, 1.0


def reproduce(overrides: Sequence[Mapping[str, Any]], folder: Path, jobs: int | None) -> str:
    """Attacks and trains under each channel and under DP-SGD, writes the charts to `folder`, and
    returns a Markdown report."""
    settings = SimulationSettings.of(SET_UP, *overrides)
    if settings.leakage.kappa:
        raise InputError("reproduce tan tries its own values of leakage.kappa: leave it out")
    victim = Victim(settings)
    clean = victim.inputs[:_EXAMPLES].flatten(1)

    defences: dict[tuple[str, float], dict[str, Any]] = {("none", 0): {}}
    attacks = {("none", 0.0): victim.scored("", "", clean, None)}
    for name, kappas in KAPPAS.items():
        for kappa in kappas:
            defences[name, kappa] = {"leakage.kappa": kappa, "leakage.channel": name}
            attacks[name, kappa] = _attack(victim, clean, Budget(kappa, name).fit(victim.inputs))
    for multiplier in NOISE_MULTIPLIERS:
        defences["DP-SGD", multiplier] = {"train.function": f"{__name__}:{_DP_SGD[multiplier]}"}
        attacks["DP-SGD", multiplier] = _attack(victim, clean, _as_channel(victim, multiplier))
    runs = [SimulationSettings.of(SET_UP, *overrides, defence) for defence in defences.values()]
    accuracy = {
        key: f.accuracy or 0 for key, f in zip(defences, run_all(runs, folder, jobs), strict=True)
    }

    baseline = attacks["none", 0].baseline_psnr
    table = [
        [
            name,
            f"{level:g}",
            f"{a.error:.4f}",
            f"{a.psnr - baseline:+.1f}",
            f"{accuracy[name, level]:.1%}",
        ]
        for (name, level), a in attacks.items()
    ]
    head = [
        "defence",
        "κ, or DP-SGD's noise multiplier",
        "squared error",
        "dB above the class's mean",
        "accuracy",
    ]
    charts.write_csv(folder / "defences.csv", [head, *table])
    by_kappa = {
        name: (list(ks), [attacks[name, k].error for k in ks]) for name, ks in KAPPAS.items()
    }
    charts.line_chart(
        folder / "error-by-kappa.png", "", "κ, nats", "squared error", by_kappa, log_x=True
    )
    frontier = {
        name: ([attacks[k].psnr - baseline for k in keys], [100 * accuracy[k] for k in keys])
        for name in (*KAPPAS, "DP-SGD")
        if (keys := [key for key in attacks if key[0] == name])
    }
    charts.line_chart(
        folder / "accuracy-by-quality.png", "", "dB above the class's mean", "accuracy, %", frontier
    )
    return "\n\n".join(
        [
            f"Our set-up: {settings.data.source_names}, {settings.clients} clients, "
            f"{settings.model}, {settings.rounds} rounds. The attacker has {len(clean)} examples "
            "exactly as noised, which is all that any inversion can give, and denoises them. The "
            f"class's mean scores {baseline:.1f} dB.",
            charts.markdown([head, *table]),
            "DP-SGD is attacked on one step, though each round takes another on every example.",
            _by_uses(victim, clean, folder),
        ]
    )


def _attack(victim: Victim, clean: Tensor, channel: Channel) -> Attempt:
    """Noises the examples, and scores how well an attacker denoises them."""
    return victim.scored("", "", channel.noised(clean), channel)


def _by_uses(victim: Victim, clean: Tensor, folder: Path) -> str:
    """Charts the attacker's error against the number of uses, for fresh noise and for one noised
    copy. The mean of n fresh copies is simulated as one copy with 1/n of the variance."""
    channel = Budget(kappa := KAPPAS["natural"][1]).fit(victim.inputs)
    averaged = (Channel.plain(channel.sigma / uses, channel.weights) for uses in USES)
    fresh = [_attack(victim, clean, copies).error for copies in averaged]
    errors = {"fresh noise": fresh, "noised once": fresh[:1] * len(USES)}
    lines = {name: (list(USES), values) for name, values in errors.items()}
    charts.line_chart(folder / "error-by-uses.png", "", "uses", "squared error", lines, log_x=True)
    rows = ([name, *(f"{error:.4f}" for error in values)] for name, values in errors.items())
    return charts.markdown([[f"squared error at κ = {kappa}, by uses", *map(str, USES)], *rows])


def _as_channel(victim: Victim, multiplier: float) -> Channel:
    """Returns the input noise that one step of DP-SGD amounts to, under the analytic attack.

    The first layer's gradient is δ·xᵀ, and |δ|·|x| is at most the clipping norm. So x is seen under
    noise of at least `multiplier`·|x|.
    """
    layer = next(
        m for m in victim.learner.load(victim.workload.first).modules() if list(m.parameters(False))
    )
    if not isinstance(layer, nn.Linear):
        raise InputError(
            "the comparison with DP-SGD needs a dense first layer: use mlp or logistic"
        )
    layer_inputs: list[Tensor] = []
    with (
        layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0])),
        torch.no_grad(),
    ):
        victim.learner.load(victim.workload.first)(victim.inputs)
    per_unit = layer_inputs[0].var(0).mean() / victim.inputs.flatten(1).var(0).mean()
    variance = multiplier**2 * float(layer_inputs[0].square().sum(1).mean() / per_unit)
    return Channel.plain(variance, torch.ones(layer.in_features))


def _dp_sgd(multiplier: float, model: nn.Module, dataset: Any, config: Mapping[str, Any]) -> None:
    """Trains for one epoch with Opacus's DP-SGD, as a `train.function`."""
    from opacus import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    private = GradSampleModuleFastGradientClipping(model, max_grad_norm=_CLIP)
    optimiser = DPOptimizerFastGradientClipping(
        # Clipped gradients are several times shorter than plain ones.
        torch.optim.SGD(model.parameters(), 3 * config["rate"]),
        noise_multiplier=multiplier,
        max_grad_norm=_CLIP,
        expected_batch_size=config["batch"],
    )
    criterion = DPLossFastGradientClipping(private, optimiser, nn.CrossEntropyLoss())
    with warnings.catch_warnings(action="ignore"):
        for inputs, labels in DataLoader(dataset, config["batch"], shuffle=True):
            optimiser.zero_grad()
            criterion(private(inputs.to(config["device"])), labels.to(config["device"])).backward()
            optimiser.step()
    private.to_standard_module()


# A run's settings name its training function, so each multiplier has a name here.
dp_sgd_low, dp_sgd_middle, dp_sgd_high = (partial(_dp_sgd, m) for m in NOISE_MULTIPLIERS)
_DP_SGD = dict(zip(NOISE_MULTIPLIERS, ("dp_sgd_low", "dp_sgd_middle", "dp_sgd_high"), strict=True))
