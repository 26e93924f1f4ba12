"""A grid of runs over any settings, to a CSV and a heat map."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import nan, prod
from pathlib import Path
from statistics import fmean
from typing import Any

from fl_chain.config.loading import assignment
from fl_chain.errors import InputError
from fl_chain.experiments import charts
from fl_chain.experiments.batch import Metrics, run_all
from fl_chain.lab.catalogue import ATTACKS
from fl_chain.simulation.settings import SimulationSettings

MAX_RUNS = 10_000

Grid = dict[str, list[str]]


def parse_grid(axes: Sequence[str], seeds: int | None) -> Grid:
    """Parses axes written `key=a,b,c`, and adds one of `seeds` seeds if that is given."""
    grid: Grid = {}
    for axis in axes:
        ((key, listed),) = assignment(axis).items()
        if key in grid or (key == "seed" and seeds):
            raise InputError(f"the grid has {key} twice: list its values once, with commas")
        values = list(dict.fromkeys(value.strip() for value in str(listed).split(",")))
        grid[key] = ["none", *ATTACKS] if (key, values) == ("attack.name", ["all"]) else values
    if not grid and not seeds:
        raise InputError("a sweep needs something to vary, as in --grid rule=spectral,fedavg")
    if (total := prod(map(len, grid.values())) * (seeds or 1)) > MAX_RUNS:
        raise InputError(f"the grid has {total:,} runs, and the limit is {MAX_RUNS:,}: split it")
    return ({"seed": list(map(str, range(seeds)))} if seeds else {}) | grid


def sweep(
    base: Sequence[Mapping[str, Any]],
    grid: Grid,
    folder: Path,
    jobs: int | None,
    score: str | None = None,
) -> str:
    """Plays each run of the grid that the folder lacks, in plaintext unless `private` is set, and
    writes the CSV and the heat map of `score`. Returns the map's numbers as a table, and each error
    once."""
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    runs = [SimulationSettings.of({"private": False}, *base, point) for point in points]
    results = run_all(runs, folder, jobs)
    errors = list(dict.fromkeys(metrics.error for metrics in results if metrics.error))
    if all(metrics.error for metrics in results):
        raise InputError(f"every run failed: {errors[0]}")

    table = list(map(Metrics.columns, results))
    names = list(dict.fromkeys(name for row in table for name in row))
    rows = ([*p.values(), *map(row.get, names)] for p, row in zip(points, table, strict=True))
    charts.write_csv(folder / "results.csv", [[*grid, *names], *rows])
    score = _score_among([n for n in names if any(row.get(n) is not None for row in table)], score)
    chart = _chart(grid, points, [row.get(score) for row in table], score, folder)
    return "\n".join([chart, *(f"failed: {e}" for e in errors)])


def _score_among(columns: list[str], wanted: str | None) -> str:
    """Chooses the figure to draw, from the `columns` that any run has."""
    figures = [name for name in columns if name != "error"]
    if wanted is None:
        own = (name for name in figures if name.startswith("metrics."))
        preferred = ("r2", "perplexity", "balanced_accuracy", "accuracy", *own, "loss")
        return next((name for name in preferred if name in figures), "accuracy")
    if wanted not in figures:
        raise InputError(f"no run has {wanted}: give --score one of {', '.join(figures)}")
    return wanted


def _chart(
    grid: Grid, points: list[dict[str, str]], values: list[Any], score: str, folder: Path
) -> str:
    """Draws the heat map, and returns its numbers as a table. The first axis runs down and the
    others across; seeds are averaged."""
    down, *across = [key for key in grid if key != "seed"] or ["seed"]
    in_percent = score in ("accuracy", "balanced_accuracy", "recall", "r2")
    factor, unit, digits = (100, ", %,", 2) if in_percent else (1, "", 4)
    cells: dict[str, dict[str, list[float]]] = {}
    for point, value in zip(points, values, strict=True):
        column = ", ".join(point[key] for key in across) or score
        shown = nan if value is None else factor * value
        cells.setdefault(point[down], {}).setdefault(column, []).append(shown)
    columns = list(cells[grid[down][0]])
    means = [list(map(fmean, row.values())) for row in cells.values()]
    title = f"test {score}{unit} by {' and '.join([down, *across])}"
    charts.heat_map(folder / "heatmap.png", title, list(cells), columns, means, digits - 1)
    body = (
        [name, *(f"{v:.{digits}f}" for v in row)] for name, row in zip(cells, means, strict=True)
    )
    return charts.markdown([[down, *columns], *body])
