"""Reproduces the tables and figures of the papers that fl-chain is built on."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from fl_chain.errors import InputError

Overrides = Sequence[Mapping[str, Any]]
# Takes the user's settings, a folder and a number of jobs; gives a report in Markdown.
Reproduce = Callable[[Overrides, Path, int | None], str]

PAPERS = ("chen", "fang", "tan")


def find_paper(name: str) -> Reproduce:
    """Returns the function that reproduces the named paper, importing only that paper's module."""
    if name.lower() not in PAPERS:
        raise InputError(f"unknown paper {name!r}: choose {', '.join(PAPERS)}")
    reproduce: Reproduce = import_module(f"fl_chain.experiments.papers.{name.lower()}").reproduce
    return reproduce
