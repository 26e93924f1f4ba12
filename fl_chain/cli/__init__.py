"""The `fl-chain` command. Commands import what they need when run, so that `--help` is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fl_chain.errors import FlChainError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (FlChainError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"fl-chain {version('fl-chain')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Federated learning that is private, poison-proof and auditable at once."""


@app.command()
def simulate(
    settings_file: Annotated[
        Path | None, typer.Argument(metavar="[RUN.TOML]", help="Settings; all have defaults.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Overrides one setting; may be repeated."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder; by default under runs/.")
    ] = None,
    rpc: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Your own Anvil or Ganache, in place of a private one."),
    ] = None,
) -> None:
    """Train a model through real shares and a real contract.

    \b
    Settings: clients, edges, colluding_edges, faulty_edges, hostile_clients,
    confirmations, rule, rounds, seed, model, train.rate, train.batch,
    train.epochs, data.source, data.split, attack.name, attack.fraction.

    \b
    Example: fl-chain simulate --set attack.name=label-flip --set rounds=10
    """
    from fl_chain.simulation.settings import Settings

    settings = Settings.load(settings_file, assignments or [])

    from fl_chain.simulation.training_run import simulate_from

    simulate_from(settings, out, rpc=rpc)


def main() -> None:
    with one_line_errors():
        app()
