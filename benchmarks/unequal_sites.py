"""Compares the default rule with FedAvg by size, on made-up hospitals that are all honest.

About 2% of the patients are ill. At one hospital they look different, and fall ill for other
reasons too.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

import fl_chain

FEATURES, SEEDS = 20, range(10)
# Each federation's sizes, and the place of its unusual hospital.
FEDERATIONS = (
    ((4000, 2000, 800, 600, 300, 150, 80, 40), 3),
    ((3000, 2500, 2000, 1500, 1200, 900, 700, 500, 400, 300, 200, 100), 4),
    ((5000, 700, 500, 300, 100), 2),
    ((1000,) * 6, 0),
)
Patients = tuple[NDArray[np.float32], NDArray[np.int64]]


def patients(
    rng: np.random.Generator, risks: NDArray[np.float64], count: int, odd: bool
) -> Patients:
    """Ten features carry the usual `risks`. Three more matter, and vary much, only at the unusual
    hospital, where another two are shifted."""
    inputs = rng.standard_normal((count, FEATURES), np.float32)
    score = inputs[:, :10] @ risks
    if odd:
        score = 0.7 * score + 0.9 * inputs[:, 10:13].sum(axis=1)
        inputs[:, 13:15] += 2.5
    else:
        inputs[:, 10:13] /= 5
    return inputs, (score + rng.logistic(size=count) > 5.3).astype(np.int64)


def auc(model: torch.nn.Module, tested: Patients) -> float:
    scores = model(torch.from_numpy(tested[0])).diff(dim=1).detach().numpy().ravel()
    well, ill = np.sort(scores[tested[1] == 0]), scores[tested[1] == 1]
    return float(np.searchsorted(well, ill).mean() / len(well))


def play(sizes: Sequence[int], odd: int, rule: str, seed: int) -> list[float]:
    """The AUC on usual and on unusual patients, and how often the unusual hospital and the others
    were flagged."""
    rng = np.random.default_rng(seed)
    risks = rng.standard_normal(10)
    risks *= 1.8 / np.linalg.norm(risks)
    sites = [patients(rng, risks, size, place == odd) for place, size in enumerate(sizes)]
    run = fl_chain.simulate(
        lambda: torch.nn.Linear(FEATURES, 2),
        sites,
        rule=rule,
        private=False,
        progress=False,
        seed=seed,
    )
    flags = np.mean([np.isin(range(len(sizes)), record.flagged) for record in run.rounds], axis=0)
    scores = [auc(run.model, patients(rng, risks, 10_000, is_odd)) for is_odd in (False, True)]
    return [*scores, flags[odd], np.delete(flags, odd).mean()]


if __name__ == "__main__":
    for sizes, odd in FEDERATIONS:
        for rule in ("fedavg", "spectral"):
            usual, unusual, own, others = np.mean(
                [play(sizes, odd, rule, s) for s in SEEDS], axis=0
            )
            print(
                f"{sizes} {rule}: AUC {usual:.3f}, {unusual:.3f}; flagged {own:.1%}, {others:.1%}"
            )
