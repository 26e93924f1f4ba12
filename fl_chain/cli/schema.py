"""The command by which a federation's sites agree on a schema."""

from pathlib import Path
from typing import Annotated

import typer

from fl_chain.cli.common import Assignments, commands
from fl_chain.cli.parties import MAX_FEE, MaxFee, PassphraseFile, Rpc, open_party, start_log
from fl_chain.errors import InputError

app = commands()


@app.command()
def schema(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FEDERATION.TOML]", help="With its [columns].")
    ] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="The owner's keystore.")] = None,
    table: Annotated[
        str | None,
        typer.Option("--from", metavar="TABLE", help="Only print the [columns] of one table."),
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="With --from: the column to predict.")
    ] = None,
    assignments: Assignments = None,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Have the sites privately agree on each column's scale, and write the schema into the file.

    The edges and the clients must be running. No row leaves a site.

    \b
    Examples:
      fl-chain schema --from patients.csv --label outcome >>federation.toml
      fl-chain schema federation.toml --key owner.json
    """
    if table and label and not (file or key):
        return _draft(table, label, assignments or [])
    if not (file and key) or table or label or assignments:
        raise InputError(
            "give either the federation's file and --key, or --from with --label and any --set"
        )
    from fl_chain.deployment.survey import agree_on_schema, describe

    start_log()
    owner = open_party(file, key, passphrase_file, rpc, max_fee)
    print("\n".join(describe(*agree_on_schema(owner))))
    return print(f"next: give the new {file} to every party, and run `fl-chain owner publish`")


def _draft(table: str, label: str, assignments: list[str]) -> None:
    import sys

    import tomlkit

    from fl_chain.config.loading import layers
    from fl_chain.config.settings import Settings
    from fl_chain.deployment.columns import Columns
    from fl_chain.learning.data.schema import Category
    from fl_chain.training.datasets import inferred_schema

    given = {"data.source": table, "data.label": label}
    notes = list[str]()
    found = inferred_schema(Settings.of(*layers(None, assignments), given), notes)
    if not found.features:
        raise InputError(f"{table} is no table, and only tables have columns to agree on")
    if found.classes or any(isinstance(feature, Category) for feature in found.features):
        notes.append(
            f"these are the classes and categories of {table} alone: add any that only other "
            "sites have, before you deploy"
        )
    for note in notes:
        print(note, file=sys.stderr)
    columns = Columns.of(found.model_dump()).model_dump(exclude_defaults=True)
    print("\n" + tomlkit.dumps({"columns": columns}), end="")
