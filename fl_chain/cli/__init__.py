"""The `fl-chain` command. Commands import what they need when run, so that `--help` is quick."""

import atexit
import gc
from typing import Annotated

import typer

from fl_chain.cli import (
    inspection,
    leakage,
    owner,
    parties,
    prediction,
    schema,
    simulation,
    watermark,
)
from fl_chain.cli.common import commands, one_line_errors

app = commands("Federated learning that is private, poison-resistant and auditable at once.")
app.add_typer(simulation.app)
app.command()(prediction.predict)
app.add_typer(inspection.app)
app.add_typer(parties.app)
app.command()(owner.deploy)
app.add_typer(schema.app)
app.add_typer(owner.app, name="owner")
app.add_typer(watermark.app, name="watermark")
app.add_typer(leakage.app, name="leakage")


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
    pass


def main() -> None:
    # torch and numba load many objects, which the collector would walk again and again.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with one_line_errors():
        app()
