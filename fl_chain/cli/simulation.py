"""The commands that train on one machine."""

from pathlib import Path
from typing import Annotated

import typer

from fl_chain.cli.common import Assignments, Out, commands

app = commands()

SettingsFile = Annotated[
    Path | None, typer.Argument(metavar="[RUN.TOML]", help="Settings; all have defaults.")
]
Jobs = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Runs side by side; by default, one a core.")
]


@app.command()
def simulate(
    settings_file: SettingsFile = None,
    assignments: Assignments = None,
    out: Out = None,
    rpc: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Your own Anvil or Ganache, in place of a private one."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in DIR, or the latest in runs/.")
    ] = False,
) -> None:
    """Train a model through real shares and a real contract.

    \b
    Settings: clients, invited, edges, colluding_edges, faulty_edges,
    hostile_clients, confirmations, rule, distances, private, ray, rounds, seed,
    track, model, task, sizes, server.momentum, server.rate, server.forget_step,
    validation, tallies, stop.patience, stop.metric, stop.goal,
    train.optimiser, train.rate, train.momentum, train.weight_decay,
    train.batch, train.epochs, train.steps, train.proximal, train.schedule,
    train.horizon, train.loss, train.outputs, train.class_axis,
    train.ignore_index, train.collate, train.step, train.evaluate, train.function,
    train.device, data.source, data.split, data.label, data.test,
    data.holdout, data.ignore, data.categorical, data.decimal,
    data.encoding, data.sheet, data.columns,
    data.image_size, data.schema, flower.client, flower.config.NAME, flower.node.NAME,
    attack.name, attack.fraction, attack.samples, watermark.owners,
    watermark.method, watermark.strength, watermark.triggers, leakage.kappa,
    leakage.channel, leakage.weights, leakage.fresh, leakage.budget,
    privacy.epsilon, privacy.delta, privacy.clip.

    \b
    Examples:
      fl-chain simulate --set attack.name=label-flip --set rounds=10
      fl-chain simulate --set data.source=patients.csv --set data.label=outcome
    """
    from fl_chain import runs
    from fl_chain.config.loading import layers
    from fl_chain.simulation.settings import SimulationSettings

    folder = out or (runs.latest_path() if resume else runs.fresh_path())
    stored = runs.stored_settings(folder) if resume else {}
    settings = SimulationSettings.of(stored, *layers(settings_file, assignments or []))

    from fl_chain.simulation.training_run import Options, simulate_from

    simulate_from(settings, Options(folder, rpc=rpc, resume=resume))


@app.command()
def sweep(
    settings_file: SettingsFile = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,…", help="A setting and its values; may be repeated."),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Repeats each run with seeds 0 to N−1.")
    ] = None,
    assignments: Assignments = None,
    out: Out = None,
    jobs: Jobs = None,
    score: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="What to draw, such as loss or metrics.f1.")
    ] = None,
) -> None:
    """Run a grid over any settings, to a CSV and a heat map.

    Runs are in plaintext unless private=true. Given the same --out again, it plays only the runs
    that are missing.

    \b
    Example: fl-chain sweep --grid attack.name=all --grid rule=spectral,median
    """
    from fl_chain.config.loading import layers
    from fl_chain.experiments import sweep
    from fl_chain.runs import fresh_path

    axes, folder = sweep.parse_grid(grid or [], seeds), out or fresh_path()
    print(sweep.sweep(layers(settings_file, assignments or []), axes, folder, jobs, score))
    print(f"saved in {folder}")


@app.command()
def reproduce(
    paper: Annotated[str, typer.Argument(metavar="NAME", help="chen, fang or tan")],
    assignments: Assignments = None,
    out: Out = None,
    jobs: Jobs = None,
) -> None:
    """Redo a source paper's tables and figures, with our assumptions.

    Given the same --out again, it plays only the training runs that are missing.
    """
    from fl_chain.config.loading import layers
    from fl_chain.experiments.papers import find_paper
    from fl_chain.runs import fresh_path

    folder = out or fresh_path()
    report = find_paper(paper)(layers(None, assignments or []), folder, jobs)
    (folder / "report.md").write_text(report + "\n", "utf-8")
    print(f"{report}\n\nsaved in {folder}")
