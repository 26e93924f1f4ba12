"""Tables and pictures of results."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from numpy.typing import NDArray

# Labels may be users' text, in which a dollar sign is no formula.
_PLAIN_TEXT: dict[Any, bool] = {"text.parse_math": False}

Curves = Mapping[str, tuple[Sequence[float], Sequence[float]]]


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Writes rows as CSV, with floats rounded and with text that no spreadsheet will run."""
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([_inert(cell) for cell in row] for row in rows)


def _inert(cell: object) -> object:
    """Rounds a float, and quotes text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return round(cell, 6) if isinstance(cell, float) else cell


def markdown(rows: Sequence[Sequence[object]]) -> str:
    """Formats rows as a Markdown table. The first row is the header."""
    header, *body = ([str(cell).replace("|", r"\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def heat_map(
    path: Path,
    title: str,
    rows: Sequence[str],
    columns: Sequence[str],
    values: list[list[float]],
    digits: int = 1,
) -> None:
    """Draws a table of values as coloured cells. NaN marks a run that failed."""
    with rc_context(_PLAIN_TEXT):
        size = (3 + 0.9 * len(columns), 2 + 0.3 * len(rows))
        figure = Figure(figsize=size, layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(values, cmap="viridis", aspect="auto")
        axes.set_xticks(range(len(columns)), columns, rotation=30, ha="right")
        axes.set_yticks(range(len(rows)), rows)
        axes.set_title(title)
        low, high = image.get_clim()
        for (row, column), value in np.ndenumerate(values):
            dark = value < low + 0.6 * (high - low)
            text = "failed" if np.isnan(value) else f"{value:.{digits}f}"
            axes.text(column, row, text, ha="center", va="center", color="w" if dark else "k")
        figure.savefig(path, dpi=120, bbox_inches="tight")


def line_chart(
    path: Path, title: str, across: str, up: str, curves: Curves, log_x: bool = False
) -> None:
    """Draws a line for each curve, and writes the points beside the picture as CSV. `across` and
    `up` label the axes."""
    points = (
        [name, *point] for name, curve in curves.items() for point in zip(*curve, strict=True)
    )
    write_csv(path.with_suffix(".csv"), [["series", across, up], *points])
    with rc_context(_PLAIN_TEXT):
        figure = Figure(figsize=(7, 4.2), layout="constrained")
        axes = figure.subplots()
        for name, (xs, ys) in curves.items():
            axes.plot(xs, ys, marker=".", label=name)
        axes.set(title=title, xlabel=across, ylabel=up, xscale="log" if log_x else "linear")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path, dpi=120)


def bars(
    path: Path, title: str, names: Sequence[str], series: Mapping[str, Sequence[float]]
) -> None:
    """Draws a group of bars for each name, with one bar for each series."""
    with rc_context(_PLAIN_TEXT):
        figure = Figure(figsize=(8, 4.2), layout="constrained")
        axes, width = figure.subplots(), 0.8 / len(series)
        for place, (label, values) in enumerate(series.items()):
            axes.bar(
                np.arange(len(names)) + (place + 0.5) * width - 0.4, values, width, label=label
            )
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
        axes.set_title(title)
        figure.legend(loc="outside upper right")
        figure.savefig(path, dpi=120)


def strips(path: Path, rows: Mapping[str, NDArray[Any]], most: int = 12) -> None:
    """Draws a row of examples for each name, all on the first row's scale. Examples that are not
    images show as bands of grey, one for each feature."""
    first = next(iter(rows.values()))[:most]
    low, high = first.min(), first.max()
    with rc_context(_PLAIN_TEXT):
        figure = Figure(figsize=(2 + 0.7 * len(first), 0.75 * len(rows)), layout="constrained")
        for axes, (name, items) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
            shown = (items[: len(first)] - low) / (high - low)
            if shown.ndim == 4:
                shown = np.moveaxis(shown[:, : 3 if shown.shape[1] == 3 else 1], 1, -1)
            elif shown.ndim != 3:
                shown = shown.reshape(len(shown), -1, 1)
            axes.imshow(np.hstack(list(shown.clip(0, 1))), "gray", vmin=0, vmax=1, aspect="auto")
            axes.set(xticks=[], yticks=[])
            axes.set_ylabel(name, rotation=0, ha="right", va="center")
        figure.savefig(path, dpi=120)
