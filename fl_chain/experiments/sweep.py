"""A grid of runs over any settings, to a CSV and a heat map."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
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


def sweep(base: Sequence[Mapping[str, Any]], grid: Grid, folder: Path, jobs: int | None) -> str:
    """Plays each run of the grid that the folder lacks, in plaintext unless `private` is set, and
    writes the CSV and the heat map. Returns the map's numbers as a table, and each error once."""
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    runs = [SimulationSettings.of({"private": False}, *base, point) for point in points]
    results = run_all(runs, folder, jobs)
    errors = list(dict.fromkeys(metrics.error for metrics in results if metrics.error))
    if all(metrics.error for metrics in results):
        raise InputError(f"every run failed: {errors[0]}")

    names = [column.name for column in fields(Metrics) if column.name != "curve"]
    rows = (
        [*point.values(), *map(asdict(metrics).get, names)]
        for point, metrics in zip(points, results, strict=True)
    )
    charts.write_csv(folder / "results.csv", [[*grid, *names], *rows])
    return "\n".join([_chart(grid, points, results, folder), *(f"failed: {e}" for e in errors)])


def _chart(grid: Grid, points: list[dict[str, str]], results: list[Metrics], folder: Path) -> str:
    """Draws the heat map, and returns its numbers as a table. The first axis runs down and the
    others across; seeds are averaged."""
    down, *across = [key for key in grid if key != "seed"] or ["seed"]
    score = "r2" if any(metrics.r2 is not None for metrics in results) else "accuracy"
    cells: dict[str, dict[str, list[float]]] = {}
    for point, metrics in zip(points, results, strict=True):
        column = ", ".join(point[key] for key in across) or score
        percent = nan if (value := getattr(metrics, score)) is None else 100 * value
        cells.setdefault(point[down], {}).setdefault(column, []).append(percent)
    columns = list(cells[grid[down][0]])
    means = [list(map(fmean, row.values())) for row in cells.values()]
    title = f"test {score}, %, by {' and '.join([down, *across])}"
    charts.heat_map(folder / "heatmap.png", title, list(cells), columns, means)
    body = ([name, *(f"{v:.2f}" for v in row)] for name, row in zip(cells, means, strict=True))
    return charts.markdown([[down, *columns], *body])
