"""Reproduces Tables 2 and 4 of Fang, Cao, Jia and Gong (USENIX Security 2020), for logistic
regression on MNIST."""

from pathlib import Path

from fl_chain.errors import InputError
from fl_chain.experiments.batch import run_all
from fl_chain.experiments.charts import markdown, write_csv
from fl_chain.experiments.papers import Overrides
from fl_chain.simulation.settings import SimulationSettings

SET_UP = {
    "private": False,
    "server.momentum": 0,
    "sizes": "equal",
    "clients": 100,
    "hostile_clients": 20,
    "model": "logistic",
    "data.split": "fang:0.5",
    "rounds": 500,
    "train": {"batch": 32, "steps": 1},
    "attack": {"name": "none", "fraction": 0.2},
}
# The paper gives no learning rate, so these are tried.
RATES = (0.03, 0.1, 0.3)
# The report marks an error rate that differs from the paper's by more than this.
TOLERANCE = 0.05

# The paper's test error rates, by rule and attack.
_BASELINES = ("none", "fang-gaussian", "label-flip")
_ON_KRUM = (*_BASELINES, "fang-krum-partial", "fang-krum")
_ON_TRIM = (*_BASELINES, "fang-trim-partial", "fang-trim")
TABLE_2 = {
    "krum-plain": dict(zip(_ON_KRUM, (0.14, 0.13, 0.13, 0.72, 0.80), strict=True)),
    "trimmed-mean": dict(zip(_ON_TRIM, (0.12, 0.11, 0.13, 0.23, 0.52), strict=True)),
    "median": dict(zip(_ON_TRIM, (0.13, 0.13, 0.15, 0.19, 0.29), strict=True)),
}
TABLE_4 = {
    "fang-krum-partial": {"krum-plain": 0.70, "trimmed-mean": 0.15, "median": 0.18},
    "fang-trim-partial": {"krum-plain": 0.14, "trimmed-mean": 0.25, "median": 0.20},
}

Cell = tuple[str, str]


def reproduce(overrides: Overrides, folder: Path, jobs: int | None) -> str:
    """Runs each rule under each attack, and returns both tables as a Markdown report. Unless the
    user sets a learning rate, it takes the one of `RATES` that best matches the paper with no
    attack."""

    def errors(cells: list[Cell], rates: list[float]) -> dict[tuple[float, str, str], float]:
        keys = [(rate, *cell) for rate in rates for cell in cells]
        runs = [
            SimulationSettings.of(
                SET_UP, *overrides, {"train.rate": r, "rule": rule, "attack.name": attack}
            )
            for r, rule, attack in keys
        ]
        found = {}
        for key, metrics in zip(keys, run_all(runs, folder, jobs), strict=True):
            if metrics.accuracy is None:
                raise InputError(f"{key[1]} under {key[2]} failed: {metrics.error}")
            found[key] = 1 - metrics.accuracy
        return found

    settings = SimulationSettings.of(SET_UP, *overrides)
    given = "rate" in settings.train.model_fields_set
    rates = [settings.train.rate] if given else list(RATES)
    clean = errors([(rule, "none") for rule in TABLE_2], rates)
    rate = min(
        rates, key=lambda r: sum(abs(clean[r, k, "none"] - TABLE_2[k]["none"]) for k in TABLE_2)
    )

    cells = [(rule, attack) for rule, row in TABLE_2.items() for attack in row]
    cells += [(rule, attack) for attack, row in TABLE_4.items() for rule in row]
    cells += [("spectral", attack) for attack in dict.fromkeys(_ON_KRUM + _ON_TRIM)]
    ours = {(rule, attack): error for (_, rule, attack), error in errors(cells, [rate]).items()}
    rows = ([*cell, error] for cell, error in ours.items())
    write_csv(folder / "errors.csv", [["rule", "attack", "test error"], *rows])

    chosen = "as set" if given else f"of {RATES}, the nearest to the paper with no attack"
    return "\n\n".join(
        [
            f"Test error rates, ours (the paper's); * marks a gap above {TOLERANCE}. "
            f"{settings.clients} clients, {settings.rounds} rounds, seed {settings.seed}. The "
            f"paper gives no learning rate: ours is {rate}, {chosen}.",
            "Table 2. For spectral, the worse of the paper's two attacks.",
            _table_2(ours),
            "Table 4: attacks with partial knowledge, on other rules than they were made for.",
            _table_4(ours),
        ]
    )


def _beside(ours: float, theirs: float) -> str:
    """Formats our error rate beside the paper's, with a star if they are far apart."""
    return f"{ours:.2f} ({theirs:.2f}){'*' if abs(ours - theirs) > TOLERANCE else ''}"


def _table_2(ours: dict[Cell, float]) -> str:
    rows = [
        [rule, *(_beside(ours[rule, attack], theirs) for attack, theirs in row.items())]
        for rule, row in TABLE_2.items()
    ]
    worse = (
        max(ours["spectral", a], ours["spectral", b])
        for a, b in zip(_ON_KRUM, _ON_TRIM, strict=True)
    )
    header = ["rule", "none", "Gaussian", "label flip", "partial", "full"]
    return markdown([header, *rows, ["spectral", *(f"{error:.2f}" for error in worse)]])


def _table_4(ours: dict[Cell, float]) -> str:
    rows = [
        [
            attack,
            *(_beside(ours[rule, attack], theirs) for rule, theirs in row.items()),
            f"{ours['spectral', attack]:.2f}",
        ]
        for attack, row in TABLE_4.items()
    ]
    return markdown([["attack", *TABLE_2, "spectral"], *rows])
