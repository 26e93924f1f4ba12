"""Runs fl-chain and Flower's SecAgg+ in turn on one core, and prints docs/performance.md's table.

Usage: compare.py FLOWER_PYTHON [CLIENTSxPARAMETERS ...]

Exits with status 1 if a size that has a goal misses it.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from fl_chain.papers.timings import FLOWER_SCRIPT

REPEATS = 3
SIZES = ["20x1000", "20x100000", "50x100000", "100x100000", "20x1000000"]

Figures = dict[str, float]

ROWS: dict[str, Callable[[Figures], str]] = {
    "fl-chain CPU, s": lambda f: f"{f['cpu_s']:.2f}",
    "… of which the chain": lambda f: f"{f['chain_cpu_s']:.2f}",
    "Flower SecAgg+ CPU, s": lambda f: f"{f['flower_cpu_s']:.2f}",
    "ratio": lambda f: f"{f['cpu_s'] / f['flower_cpu_s']:.2f}",
    "upload, bytes a parameter": lambda f: f"{f['upload_bytes_per_client'] / f['parameters']:.2f}",
    "gas, first round": lambda f: f"{f['first_round_gas'] / 1e6:.2f}M",
    "gas, later rounds": lambda f: f"{f['last_round_gas'] / 1e6:.2f}M",
    "largest transaction, gas": lambda f: f"{f['largest_transaction_gas'] / 1e6:.2f}M",
    "largest transaction, KiB": lambda f: f"{f['largest_transaction_bytes'] / 1024:.1f}",
}
GOALS: dict[str, Callable[[Figures], bool]] = {
    "no more CPU than Flower at 100 × 100k": lambda f: (
        (f["clients"], f["parameters"]) != (100, 100_000) or f["cpu_s"] <= f["flower_cpu_s"]
    ),
    "at most 8.5 bytes a parameter at 100k": lambda f: (
        f["parameters"] != 100_000 or f["upload_bytes_per_client"] <= 850_000
    ),
    "at most 2.6M gas at 20 clients": lambda f: f["clients"] != 20 or f["first_round_gas"] <= 2.6e6,
    "at most 30M gas": lambda f: f["first_round_gas"] <= 30e6,
    "transactions within 2^24 gas and 128 KiB": lambda f: (
        f["largest_transaction_gas"] <= 2**24 and f["largest_transaction_bytes"] <= 2**17
    ),
}


def run(python: str, script: Path, *arguments: int) -> Figures:
    # Overrides of OpenBLAS's choice of kernel only slow it down.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    environment |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    command = [python, str(script), *map(str, arguments)]
    return dict(json.loads(subprocess.check_output(command, env=environment)))


def measure(flower_python: str, size: str) -> Figures:
    clients, parameters = map(int, size.split("x"))
    print(f"timing {clients} × {parameters:,}", file=sys.stderr)
    ours = run(
        sys.executable, Path(__file__).with_name("fl_chain_round.py"), clients, parameters, REPEATS
    )
    flower = [run(flower_python, FLOWER_SCRIPT, clients, parameters) for _ in range(REPEATS)]
    flower_cpu = median(figures["cpu_s"] for figures in flower)
    return ours | {"clients": clients, "parameters": parameters, "flower_cpu_s": flower_cpu}


def main(flower_python: str, *sizes: str) -> None:
    if hasattr(os, "sched_setaffinity"):  # children inherit it, Anvil too
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    columns = [measure(flower_python, size) for size in sizes or SIZES]
    table = [
        ["clients × parameters", *(f"{f['clients']} × {f['parameters']:,}" for f in columns)],
        ["---"] * (len(columns) + 1),
        *([name, *map(cell, columns)] for name, cell in ROWS.items()),
    ]
    print("\n".join(f"| {' | '.join(row)} |" for row in table))
    if missed := [goal for goal, met in GOALS.items() if not all(map(met, columns))]:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
