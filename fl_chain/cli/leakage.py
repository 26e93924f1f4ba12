"""The commands that compute, compare and test how much of a client's data can be reconstructed."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fl_chain.cli.common import AsJson, Assignments, Out, commands
from fl_chain.cli.simulation import SettingsFile
from fl_chain.errors import InputError

if TYPE_CHECKING:
    from pathlib import Path

    from fl_chain.learning.leakage.bounds import Spectrum

app = commands("How much of a client's data can be reconstructed, in nats an example.")

Eigenvalues = Annotated[
    str | None,
    typer.Option(metavar="A,B,…", help="Use this spectrum, not the first client's data."),
]
Positive = Annotated[float, typer.Argument(min=1e-30, max=1e30)]


def _spectrum(file: "Path | None", assignments: list[str] | None, listed: str | None) -> "Spectrum":
    from fl_chain.learning.leakage.bounds import Spectrum
    from fl_chain.simulation.settings import SimulationSettings

    settings = SimulationSettings.load(file, assignments or [])
    if listed is None:
        from fl_chain.experiments.leakage_comparison import first_spectrum

        return first_spectrum(settings)
    try:
        values = [float(value) for value in listed.split(",")]
        if not all(0 <= value < 1e30 for value in values) or not any(values):
            raise ValueError
    except ValueError:
        raise InputError("--eigenvalues are variances with commas between, as 4,1,0.25") from None
    return Spectrum.of(values)


def _report(spectrum: "Spectrum", kappa: float, sigma: float, as_json: bool) -> None:
    from math import expm1

    figures = {
        "kappa": (kappa, "nats of each example get through, for each noised copy"),
        "sigma": (sigma, "the natural channel's variance"),
        "white_ratio": (
            1 / expm1(min(2 * kappa / spectrum.dimension, 700)),
            "the white channel's variance, over the data's",
        ),
        "error_floor": (
            spectrum.error_floor(kappa),
            "least mean squared error a feature, were the data Gaussian",
        ),
        "entropy_floor": (spectrum.entropy_floor(kappa), "the same by Tan et al.'s looser formula"),
        "variance": (spectrum.error_floor(0), "the error of an attacker who has seen nothing"),
    }
    if as_json:
        return print(json.dumps({name: value for name, (value, _) in figures.items()}, indent=2))
    return print(
        *(f"{name:<14}{value:<12.7g}{meaning}" for name, (value, meaning) in figures.items()),
        sep="\n",
    )


@app.command()
def sigma(
    kappa: Positive,
    settings_file: SettingsFile = None,
    assignments: Assignments = None,
    eigenvalues: Eigenvalues = None,
    as_json: AsJson = False,
) -> None:
    """The noise that lets KAPPA nats through, and the error that it leaves an attacker."""
    spectrum = _spectrum(settings_file, assignments, eigenvalues)
    _report(spectrum, kappa, spectrum.natural(kappa), as_json)


@app.command()
def kappa(
    sigma: Positive,
    settings_file: SettingsFile = None,
    assignments: Assignments = None,
    eigenvalues: Eigenvalues = None,
    as_json: AsJson = False,
) -> None:
    """The nats that noise of variance SIGMA lets through."""
    spectrum = _spectrum(settings_file, assignments, eigenvalues)
    _report(spectrum, spectrum.kappa(sigma), sigma, as_json)


@app.command()
def compare(
    settings_file: SettingsFile = None,
    assignments: Assignments = None,
    noise_multiplier: Annotated[
        float, typer.Option(min=1e-9, help="DP-SGD's: the noise's deviation, over the clip.")
    ] = 1.0,
    keep: Annotated[
        float,
        typer.Option(min=1e-9, max=1, help="The fraction of coordinates that compression keeps."),
    ] = 0.1,
    as_json: AsJson = False,
) -> None:
    """DP-SGD, large batches and compression in the same unit: nats a step, for a whole batch."""
    from fl_chain.experiments import charts
    from fl_chain.experiments.leakage_comparison import compare_defences
    from fl_chain.simulation.settings import SimulationSettings

    found = compare_defences(
        SimulationSettings.load(settings_file, assignments or []), noise_multiplier, keep
    )
    rows: list[list[Any]] = [[defence, f"{nats:.4g}"] for defence, nats in found.items()]
    print(
        json.dumps(found, indent=2)
        if as_json
        else charts.markdown([["defence", "nats a step, at most"], *rows])
    )


@app.command()
def attack(
    settings_file: SettingsFile = None,
    assignments: Assignments = None,
    method: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="analytic, dlg or inverting; by default all."),
    ] = None,
    examples: Annotated[int, typer.Option(min=1, help="How many single updates to attack.")] = 16,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Reconstruct examples from one client's update and from the opened sum, and draw them."""
    from fl_chain.experiments import charts
    from fl_chain.experiments.reconstruction import Victim
    from fl_chain.lab.inversion import INVERSIONS
    from fl_chain.runs import fresh_path
    from fl_chain.simulation.settings import SimulationSettings

    methods = [name.lower() for name in method or INVERSIONS]
    if unknown := set(methods) - set(INVERSIONS):
        raise InputError(f"unknown method {min(unknown)!r}: choose {', '.join(INVERSIONS)}")
    victim = Victim(SimulationSettings.load(settings_file, assignments or []))
    if not (attempts := list(victim.attempts(methods, examples))):
        raise InputError("the analytic attack needs a dense first layer: choose another method")
    (out := out or fresh_path()).mkdir(parents=True, exist_ok=True)
    strips = {f"{a.target}, {a.method}\n{a.psnr:.1f} dB": a.images.numpy() for a in attempts}
    charts.strips(
        picture := out / "reconstructions.png",
        {"original": victim.inputs[:examples].numpy(), **strips},
    )

    best = max(attempts, key=lambda attempt: attempt.psnr - attempt.baseline_psnr)
    names = ("target", "method", "psnr", "baseline_psnr", "denoised")
    rows = [{name: getattr(attempt, name) for name in names} for attempt in attempts]
    if as_json:
        head = {"psnr": best.psnr, "baseline_psnr": best.baseline_psnr}
        return print(json.dumps({**head, "attacks": rows, "picture": str(picture)}, indent=2))
    body = ([a.target, a.method, f"{a.psnr:.1f}", f"{a.baseline_psnr:.1f}"] for a in attempts)
    print(charts.markdown([["target", "attack", "PSNR, dB", "the class's mean image"], *body]))
    return print(f"drawn in {picture}")


@app.command()
def probe(
    settings_file: SettingsFile = None,
    assignments: Assignments = None,
    federations: Annotated[
        int, typer.Option(min=2, help="How many federations to play, each with the next seed.")
    ] = 4,
    probes: Annotated[
        int, typer.Option(min=1, help="How many records get a probe of their own, in each.")
    ] = 57,
    records: Annotated[
        int | None, typer.Option(min=1, help="Keep at most this many records at each site.")
    ] = None,
    absent: Annotated[
        int, typer.Option(min=0, help="How many sites, drawn at random, miss each round.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """What hostile clients learn about one site: its records, its classes and its update."""
    from dataclasses import asdict

    from fl_chain.experiments import charts
    from fl_chain.experiments.probing.study import Study, table
    from fl_chain.simulation.settings import SimulationSettings

    settings = SimulationSettings.load(settings_file, assignments or [])
    figures = Study(federations, probes, records, absent).figures(settings)
    print(
        json.dumps({"figures": list(map(asdict, figures))}, indent=2)
        if as_json
        else charts.markdown(table(figures))
    )
