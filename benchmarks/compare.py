"""Runs fl-chain and its peers in turn on one core, and prints docs/performance.md's tables.

Usage: compare.py PEERS_PYTHON [CLIENTSxPARAMETERS[xT] ...]

Exits with status 1 if a size that has a goal misses it.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from fl_chain.experiments.charts import markdown
from fl_chain.experiments.papers.timings import FLOWER_SCRIPT

REPEATS = 3
SIZES = ["20x1000", "20x100000", "50x100000", "100x100000", "20x1000000", "20x100000x2"]
# MPyC would take minutes at its goal's size. Its cost is linear in the parameters, so it is timed
# at two smaller ones and the line through them is extended.
MPYC_SIZE, MPYC_PARAMETERS = (50, 100_000, 1), (2000, 10_000)
HERE = Path(__file__).parent

Figures = dict[str, Any]

ROWS: dict[str, Callable[[Figures], str]] = {
    "fl-chain CPU, s": lambda f: f"{f['cpu_s']:.2f}",
    "… of which the clients": lambda f: f"{f['clients_cpu_s']:.2f}",
    "… the edges": lambda f: f"{f['cpu_s'] - f['clients_cpu_s'] - f['chain_cpu_s']:.2f}",
    "… the chain": lambda f: f"{f['chain_cpu_s']:.2f}",
    "Flower SecAgg+ CPU, s": lambda f: f"{f['flower_cpu_s']:.2f}",
    "**ratio**": lambda f: f"**{f['ratio']:.2f}**",
    "one client's CPU, ms": lambda f: f"{1000 * f['client_cpu_s']:.1f}",
    "**… over a Flower client's**": lambda f: f"**{f['client_ratio']:.2f}**",
    "MPyC's CPU over fl-chain's": lambda f: (
        f"{1 / f['share_of_mpyc']:.0f}" if "share_of_mpyc" in f else ""
    ),
    "peak memory, all parties, MB": lambda f: f"{f['peak_mb']:.0f}",
    "upload, bytes a parameter": lambda f: f"{f['upload_bytes_per_client'] / f['size'][1]:.2f}",
    "gas, first round": lambda f: f"{f['first_round_gas'] / 1e6:.2f}M",
    "gas, later rounds": lambda f: f"{f['last_round_gas'] / 1e6:.2f}M",
    "largest transaction, gas": lambda f: f"{f['largest_transaction_gas'] / 1e6:.2f}M",
    "largest transaction, KiB": lambda f: f"{f['largest_transaction_bytes'] / 1024:.1f}",
    "wall time, s": lambda f: f"{sum(f['seconds'].values()):.2f}",
}
# The upper limit of each figure, at each size that has a goal.
GOALS: dict[str, dict[str, float]] = {
    "ratio": {"100x100000": 0.5, "20x100000": 1, "20x1000000": 1},
    "client_ratio": {"100x100000": 0.5, "20x100000": 0.5, "20x1000000": 0.5},
    "share_of_mpyc": {"50x100000": 1 / 50},
    "upload_bytes_per_client": {"20x100000": 850_000},
    "first_round_gas": {"20x100000": 2.2e6, "100x100000": 25e6},
    "largest_transaction_gas": {"100x100000": 2**24},
    "largest_transaction_bytes": {"100x100000": 2**17},
}


def run(python: str, script: Path, *arguments: int | str) -> Figures:
    """Runs a benchmark script on one thread, and returns the figures that it prints as JSON."""
    # Overrides of OpenBLAS's choice of kernel only slow it down.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    environment |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    command = [python, str(script), *map(str, arguments)]
    return dict(json.loads(subprocess.check_output(command, env=environment)))


def mpyc_cpu(python: str, clients: int, parameters: int) -> float:
    """Estimates MPyC's CPU seconds for a round, by extrapolating from two smaller ones."""
    small, large = MPYC_PARAMETERS
    first, second = (
        float(run(python, HERE / "mpyc_round.py", clients, d, "-M5", "-T1", "--no-log")["cpu_s"])
        for d in MPYC_PARAMETERS
    )
    return first + (second - first) * (parameters - small) / (large - small)


def measure(peers_python: str, size: str) -> Figures:
    """Times fl-chain and its peers at one `size`, written CLIENTSxPARAMETERS[xT]."""
    clients, parameters, colluding = (*map(int, size.split("x")), 1)[:3]
    print(f"timing {size}", file=sys.stderr)
    ours = run(sys.executable, HERE / "fl_chain_round.py", clients, parameters, REPEATS, colluding)
    flower = [run(peers_python, FLOWER_SCRIPT, clients, parameters) for _ in range(REPEATS)]
    ours["size"] = (clients, parameters, colluding)
    ours["clients_cpu_s"] = clients * ours["client_cpu_s"]
    ours["flower_cpu_s"] = median(figures["cpu_s"] for figures in flower)
    ours["ratio"] = ours["cpu_s"] / ours["flower_cpu_s"]
    ours["client_ratio"] = ours["client_cpu_s"] / median(f["cpu_s_per_client"] for f in flower)
    if ours["size"] == MPYC_SIZE:
        ours["share_of_mpyc"] = ours["cpu_s"] / mpyc_cpu(peers_python, clients, parameters)
    return ours


def heading(clients: int, parameters: int, colluding: int) -> str:
    return f"{clients} × {parameters:,}" + f", t = {colluding}" * (colluding > 1)


def main(peers_python: str, *sizes: str) -> None:
    if hasattr(os, "sched_setaffinity"):  # children inherit it, Anvil too
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    columns = {size: measure(peers_python, size) for size in sizes or SIZES}
    head = ["clients × parameters", *(heading(*f["size"]) for f in columns.values())]
    rows = [[name, *map(cell, columns.values())] for name, cell in ROWS.items()]
    rows += [
        [f"… {phase}", *(f"{f['seconds'][phase]:.2f}" for f in columns.values())]
        for phase in next(iter(columns.values()))["seconds"]
    ]
    print(markdown([head, *rows]), end="\n\n")
    print(markdown(run(sys.executable, HERE / "arithmetic.py")["table"]))
    missed = [
        f"{name} at {size} is {columns[size][name]:.3g}, above {most:.3g}"
        for name, limits in GOALS.items()
        for size, most in limits.items()
        if size in columns and columns[size][name] > most
    ]
    if missed:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
