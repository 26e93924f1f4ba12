"""Times one round without training, for Figures 5 to 7 of Chen et al."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fl_chain.errors import SetupError
from fl_chain.experiments.charts import Curves
from fl_chain.lab.defence import Context
from fl_chain.lab.plaintext import fedavg, multi_krum
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.parameters import default_hostile
from fl_chain.simulation.federation import LocalFederation

FLOWER = "Flower SecAgg+"
FLOWER_SCRIPT = Path(__file__).with_name("flower_secagg.py")


def _updates(clients: int, dimension: int) -> Floats:
    return np.random.default_rng(0).standard_normal((clients, dimension))


def phases(clients: int, edges: int, dimension: int) -> dict[str, float]:
    """Measures the wall time of each phase of a round, with the parties taking turns. A small round
    runs first, so that loading the kernels is not timed."""
    with LocalFederation(clients, edges) as federation:
        federation.aggregate(list(_updates(clients, 2)))
        return federation.aggregate(list(_updates(clients, dimension))).seconds


def by_phase(sizes: Sequence[int], measured: Sequence[dict[str, float]]) -> Curves:
    """Turns the phase times measured at each size into one curve for each phase."""
    return {phase: (sizes, [seconds[phase] for seconds in measured]) for phase in measured[0]}


def other_schemes(sizes: Sequence[int], dimension: int) -> Curves:
    """Times plaintext FedAvg and Multi-Krum for each number of clients in `sizes`, and Flower's
    SecAgg+ too if it is installed here or `FLOWER_PYTHON` is set."""
    curves = {}
    for name, rule in (("FedAvg, in plaintext", fedavg), ("Multi-Krum, in plaintext", multi_krum)):
        seconds = []
        for clients in sizes:
            updates, start = _updates(clients, dimension), time.perf_counter()
            rule(updates, Context(default_hostile(clients)))
            seconds.append(time.perf_counter() - start)
        curves[name] = (sizes, seconds)
    if python := os.environ.get("FLOWER_PYTHON") or (find_spec("flwr") and sys.executable):
        curves[FLOWER] = (sizes, [_flower(python, m, dimension) for m in sizes])
    return curves


def _flower(python: str, clients: int, dimension: int) -> float:
    command = [python, str(FLOWER_SCRIPT), str(clients), str(dimension)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise SetupError(f"timing Flower needs flwr 1.42 in {python}: {cause}")
    return float(json.loads(done.stdout)["wall_s"])
