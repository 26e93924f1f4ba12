"""Prints the tutorial's tables: the federation beside pooled training and each site alone, and the
ways to choose a model. Run it in the folder that prepare.py wrote; it needs scikit-learn."""

import copy
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import fl_chain
from fl_chain.config.settings import DEFAULT_VALIDATION
from fl_chain.learning.examples import DatasetExamples
from fl_chain.learning.models import mlp
from fl_chain.training.validation import held_back

SEEDS, RATE, BATCH = range(10), 0.1, 64
# One party's epochs are cheap and noisy, so it gets more patience than the federation.
EPOCHS, PATIENCE = 2000, 30
SETTINGS = tomllib.loads(Path(__file__).with_name("settings.toml").read_text())
MAJORITY = "the sites' majority"
Rows = tuple[Tensor, Tensor]


def joined(parts: list[Any]) -> Rows:
    inputs, labels = zip(*(part[:] for part in parts), strict=True)
    return torch.cat(inputs), torch.cat(labels)


def train_alone(train: Rows, held: Rows) -> tuple[nn.Module, float]:
    """Trains the federation's network by SGD, and keeps the epoch of the least loss on `held`. Its
    threshold is the rate of deaths, which gives a calibrated model the best balanced accuracy."""
    inputs, labels = train
    model = mlp(inputs.shape[1:], 2)
    optimiser = torch.optim.SGD(model.parameters(), RATE)
    best, least, best_epoch = model, float("inf"), 0
    for epoch in range(EPOCHS):
        for batch in torch.split(torch.randperm(len(labels)), BATCH):
            optimiser.zero_grad()
            torch.autograd.backward(cross_entropy(model(inputs[batch]), labels[batch]))
            optimiser.step()
        if (loss := cross_entropy(model(held[0]), held[1]).item()) < least:
            best, least, best_epoch = copy.deepcopy(model), loss, epoch
        elif epoch - best_epoch >= PATIENCE:
            break
    return best, labels.float().mean().item()


def scores(model: nn.Module, threshold: float | None, elsewhere: Rows, later: Rows) -> list[float]:
    risks, later_risks = (model(rows[0]).softmax(1)[:, 1].detach() for rows in (elsewhere, later))
    return [
        metrics.roc_auc_score(elsewhere[1], risks),
        metrics.average_precision_score(elsewhere[1], risks),
        metrics.balanced_accuracy_score(elsewhere[1], risks > (threshold or 0.5)),
        metrics.roc_auc_score(later[1], later_risks),
    ]


def baselines(
    names: list[str], data: fl_chain.Datasets, seed: int
) -> Iterator[tuple[str, tuple[nn.Module, float]]]:
    """Trains on all sites' rows and on each one's, keeping back the rows that the sites do."""
    parts = {
        name: held_back(DatasetExamples(own, name), DEFAULT_VALIDATION, data.schema, [seed, site])
        for site, (name, own) in enumerate(zip(names, data.clients, strict=True))
    }
    groups = {"pooled": list(parts.values())} | {f"{n} alone": [own] for n, own in parts.items()}
    for name, group in groups.items():
        torch.manual_seed(seed)
        train, held = map(list, zip(*group, strict=True))
        yield name, train_alone(joined(train), joined(held))


def choices(rounds: list[fl_chain.RoundRecord]) -> dict[str, fl_chain.RoundRecord]:
    scored = [(record.validation, record) for record in rounds if record.validation]
    return {
        MAJORITY: [record for found, record in scored if found.is_best][-1],
        "the least pooled loss": min(scored, key=lambda pair: pair[0].scores.loss or np.inf)[1],
        "the last model": rounds[-1],
    }


def show(header: str, table: dict[str, list[list[Any]]]) -> None:
    print(f"\n| {header} |")
    for name, runs in table.items():
        cells = zip(np.mean(runs, 0), np.std(runs, 0, ddof=1), strict=True)
        print(f"| {name} | " + " | ".join(f"{mean:.4f} ± {sd:.4f}" for mean, sd in cells) + " |")


def main() -> None:
    tables = sorted(Path("sites").glob("*.csv"))
    load = partial(fl_chain.load_data, tables, label="outcome")
    data = load(test="elsewhere.csv")
    tests = joined([data.test]), joined([load(test="later.csv").test])
    models, chosen = defaultdict(list), defaultdict(list)
    for seed in SEEDS:
        simulate = partial(fl_chain.simulate, mlp, data, seed=seed, private=False, progress=False)
        run, unstopped = simulate(**SETTINGS), simulate(rounds=SETTINGS["rounds"])
        models["the federation"].append(scores(run.best_model, run.best_threshold, *tests))
        for name, trained in baselines([table.stem for table in tables], data, seed):
            models[name].append(scores(*trained, *tests))
        for how, rounds in (("stopped early", run.rounds), ("all rounds", unstopped.rounds)):
            ways = choices(rounds)
            for name, own in ways.items():
                gain = (own.auc or 0) - (ways[MAJORITY].auc or 0)
                chosen[f"{how}: {name}"].append([own.round, own.auc, gain, own.average_precision])
        print(f"seed {seed}: the best model is number {run.best_round}", flush=True)
    show("trained on | AUC | average precision | balanced accuracy | AUC on later.csv", models)
    show("chosen by | round | AUC | AUC over the majority's | average precision", chosen)
    print("\n| logistic regression on | AUC |")
    sites = {f"{t.stem} alone": [own] for t, own in zip(tables, data.clients, strict=True)}
    for name, group in ({"pooled": list(data.clients)} | sites).items():
        risks = LogisticRegression().fit(*joined(group)).decision_function(tests[0][0])
        print(f"| {name} | {metrics.roc_auc_score(tests[0][1], risks):.4f} |")


if __name__ == "__main__":
    main()
