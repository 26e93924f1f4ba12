"""Turns Flower's metrics into a round's scores."""

from collections.abc import Sequence
from math import isfinite

import numpy as np
import torch

from fl_chain.learning.flower.site import Config, Evaluation


def numbers_in(metrics: Config) -> dict[str, float]:
    """Returns the metrics that are finite numbers. A list gives `name[0]`, `name[1]` and so on."""
    figures: dict[str, float] = {}
    for name, value in metrics.items():
        array = np.asarray(value.tolist() if isinstance(value, torch.Tensor) else value)
        if array.dtype.kind in "fiub":
            keys = [f"{name}[{i}]" for i in range(array.size)] if array.ndim else [name]
            figures |= zip(keys, map(float, array.ravel()), strict=True)
    return {name: figure for name, figure in figures.items() if isfinite(figure)}


def weighted_means(evaluations: Sequence[Evaluation]) -> dict[str, float]:
    """Averages each metric over the clients that report it, by their counts of examples."""
    reports: dict[str, list[tuple[float, int]]] = {}
    for evaluation in evaluations:
        for name, figure in numbers_in(evaluation.metrics).items():
            reports.setdefault(name, []).append((figure, evaluation.examples))
    return {
        name: sum(figure * count for figure, count in pairs) / sum(count for _, count in pairs)
        for name, pairs in reports.items()
    }
