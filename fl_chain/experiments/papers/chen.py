"""Reproduces Figures 3 to 7 and Table 2 of Chen, Zhang, Qin and Hong (J. Computer Applications
43(7), 2023).

The paper's data, model and attack are unknown to us, so we run its experiments on our own set-up.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fl_chain.config.functions import name_of
from fl_chain.errors import InputError
from fl_chain.experiments.batch import Metrics, run_all
from fl_chain.experiments.charts import line_chart, markdown
from fl_chain.experiments.papers import Overrides, timings
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.training.workload import load_workload

SET_UP = {
    "private": False,
    "server.momentum": 0,
    "sizes": "equal",
    "attack": {"name": "label-flip", "fraction": 0.3},
}
# Each curve's settings, and the paper's final accuracy.
FIGURE_3: dict[str, tuple[dict[str, Any], float]] = {
    "clean FedAvg": ({"rule": "fedavg", "attack.name": "none"}, 97.8),
    "poisoned FedAvg": ({"rule": "fedavg"}, 68.7),
    "defended, through the protocol": ({"private": True}, 94.2),
}
# Figure 4's fractions of poisoned clients, or of poisoned examples.
FRACTIONS = (0.1, 0.2, 0.3, 0.4, 0.5)
EDGE_COUNTS = (5, 7, 9, 11)

Play = Callable[..., list[Metrics]]


def reproduce(overrides: Overrides, folder: Path, jobs: int | None) -> str:
    """Runs the paper's experiments, writes the charts to `folder`, and returns a Markdown
    report."""

    def play(*changes: Mapping[str, Any], curves: bool = False) -> list[Metrics]:
        runs = [SimulationSettings.of(SET_UP, *overrides, change) for change in changes]
        results = run_all(runs, folder, jobs, curves)
        for metrics in results:
            if metrics.error:
                raise InputError(f"a run failed: {metrics.error}")
        return results

    settings = SimulationSettings.of(SET_UP, *overrides)
    training = play(*(change for change, _ in FIGURE_3.values()), curves=True)
    return "\n\n".join(
        [
            f"Our set-up: {settings.data.source_names}, split {settings.data.split} among "
            f"{settings.clients} clients; {settings.model}; {settings.rounds} rounds; "
            f"{settings.attack.fraction:.0%} of the clients use {settings.attack.name}; the rule "
            f"is {settings.rule}. The paper's data, model and attack are unknown to us.",
            _figure_3(training, folder),
            _figure_4(play, name_of(settings.rule), folder),
            _figures_5_to_7(settings, folder),
            _table_2(training),
        ]
    )


def _percent(metrics: Metrics) -> float:
    return 100 * (metrics.accuracy or 0)


def _figure_3(results: list[Metrics], folder: Path) -> str:
    """Charts accuracy by round: clean, poisoned, and defended."""
    named = dict(zip(FIGURE_3, results, strict=True))
    curves = {
        name: (range(1, len(metrics.curve) + 1), [100 * accuracy for accuracy in metrics.curve])
        for name, metrics in named.items()
    }
    line_chart(folder / "figure3.png", "Accuracy by round", "round", "test accuracy, %", curves)
    rows = ([name, f"{_percent(named[name]):.1f}", paper] for name, (_, paper) in FIGURE_3.items())
    return "Figure 3: final accuracy, %.\n\n" + markdown([["run", "ours", "the paper's"], *rows])


def _figure_4(play: Play, rule: str, folder: Path) -> str:
    """Charts accuracy against the fraction of poisoned clients, and of poisoned examples."""
    changes = {
        f"{name}, poisoned {what}": [{"rule": name} | vary(fraction) for fraction in FRACTIONS]
        for what, vary in (("users", _poisoned_users), ("samples", _poisoned_samples))
        for name in ("fedavg", rule)
    }
    results = iter(play(*(change for row in changes.values() for change in row)))
    curves = {name: (FRACTIONS, [_percent(next(results)) for _ in FRACTIONS]) for name in changes}
    line_chart(folder / "figure4.png", "Accuracy by poison", "fraction", "test accuracy, %", curves)
    rows = ([name, *(f"{value:.1f}" for value in values)] for name, (_, values) in curves.items())
    return (
        "Figure 4: accuracy, %, by the fraction of users who flip every label, or of every "
        "user's samples that are flipped. f stays as it is.\n\n"
        + markdown([["run", *FRACTIONS], *rows])
    )


def _poisoned_users(fraction: float) -> dict[str, Any]:
    """Returns the settings under which a fraction of the clients flip every label."""
    return {"attack.name": "label-flip", "attack.fraction": fraction}


def _poisoned_samples(fraction: float) -> dict[str, Any]:
    """Returns the settings under which every client flips a fraction of its labels."""
    return _poisoned_users(1) | {"attack.samples": fraction}


def _figures_5_to_7(settings: SimulationSettings, folder: Path) -> str:
    """Charts a round's time by clients, by edges, and beside other schemes."""
    dimension, clients = load_workload(settings).first.dimension, settings.clients
    users = sorted({min(max(3, clients * halves // 2), 100) for halves in (1, 2, 4, 7, 10)})
    by_users = [timings.phases(count, settings.edges, dimension) for count in users]
    by_edges = [timings.phases(clients, count, dimension) for count in EDGE_COUNTS]
    schemes = {
        "fl-chain": (users, [sum(seconds.values()) for seconds in by_users]),
        **timings.other_schemes(users, dimension),
    }
    parts = [f"Seconds for one round of {dimension:,} parameters, all parties in turn."]
    for number, axis, curves in (
        (5, "users", timings.by_phase(users, by_users)),
        (6, "edges", timings.by_phase(EDGE_COUNTS, by_edges)),
        (7, "users", schemes),
    ):
        line_chart(folder / f"figure{number}.png", f"Time by {axis}", axis, "seconds", curves)
        sizes = next(iter(curves.values()))[0]
        rows = ([name, *(f"{s:.3f}" for s in seconds)] for name, (_, seconds) in curves.items())
        parts += [f"Figure {number}.", markdown([[axis, *sizes], *rows])]
    if timings.FLOWER not in schemes:
        parts.append("To add Flower, set FLOWER_PYTHON to a Python that has flwr 1.42.")
    return "\n\n".join(parts)


def _table_2(results: list[Metrics]) -> str:
    """Tabulates the schemes' properties, with the measured figures of Figure 3's runs."""
    _, poisoned, defended = results
    rows = [
        ["property", "FedAvg", "Multi-Krum in plaintext", "SecAgg+", "fl-chain"],
        ["privacy", "no", "no", "yes", "against t edges; norms and distances are public"],
        ["authentication", "-", "-", "-", "signed, time-stamped manifests, checked on the chain"],
        [
            "poison detection",
            "no",
            "yes",
            "no",
            f"{defended.hostile_flagged or 0:.0%} flagged here",
        ],
        [
            "robustness",
            f"{_percent(poisoned):.1f}% here",
            "yes",
            "no",
            f"{_percent(defended):.1f}% here",
        ],
        ["no single point of failure", "no", "no", "no", "any e edges may fail"],
    ]
    return (
        "Table 2. Cells without a figure follow from each scheme's design; - is left to the "
        "transport.\n\n" + markdown(rows)
    )
