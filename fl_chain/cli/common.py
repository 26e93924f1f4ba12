"""What the commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fl_chain.errors import FlChainError

Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Overrides one setting; may be repeated."),
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where results go; by default under runs/.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def commands(help_text: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Ends the program with one line, and no traceback, for an error that a user can act on."""
    try:
        yield
    except (FlChainError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
