"""Works out a model's scores from its outputs and their targets."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import exp, inf
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fl_chain import curves
from fl_chain.errors import InputError
from fl_chain.learning.reading import Reading
from fl_chain.scores import Evaluation, Scores, finite

_LARGEST_EXPONENT = 700

# The counts of positives and of negatives by level of score; see `curves`.
_Curve = tuple[NDArray[np.intp], NDArray[np.intp]]


def log_odds_of(logits: Tensor) -> Tensor:
    """Gives each class's log-odds against the rest, from rows of logits. One logit is class 1's,
    and gives two columns too."""
    if logits.shape[1] <= 2:
        gap = logits if logits.shape[1] == 1 else logits.diff()
        return torch.cat([-gap, gap], 1)
    logs = logits.log_softmax(1)
    # Only the likeliest class can be so near 1 that 1 − p would round to 0.
    top, place = logits.max(1, keepdim=True)
    rest = logits.scatter(1, place, -inf).logsumexp(1, keepdim=True)
    return (logs - (-logs.exp()).log1p()).scatter(1, place, top - rest)


def chosen_classes(logits: Tensor, threshold: float | None) -> Tensor:
    """Gives the class that each row of logits predicts: the likeliest or, with a `threshold`, class
    1 where its probability is above that. One logit is class 1's."""
    if logits.shape[1] > 2:
        if threshold is not None:
            raise InputError(f"a threshold is for two classes, and the model has {logits.shape[1]}")
        return logits.argmax(1)
    cut = torch.tensor(0.5 if threshold is None else threshold, dtype=torch.float64).logit()
    return (log_odds_of(logits)[:, 1] > cut.item()).long()


class Scorer:
    """Adds up a test set's scores but the loss, batch by batch. Without a `reading` it has none.
    `threshold` is that of `chosen_classes`."""

    def __init__(self, reading: Reading | None, threshold: float | None = None) -> None:
        self._reading, self._threshold = reading, threshold
        self._surprise = 0.0
        self._right = self._counted = 0
        self._is_text = False
        # The outputs and the targets, a row for each example, where a score needs them all.
        self._outputs: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._chosen: list[Tensor] = []

    def add(self, outputs: Tensor, targets: Tensor) -> int:
        """Scores a batch's outputs against its targets, and returns how many of those count."""
        assert self._reading is not None
        self._reading.check_shapes(outputs, targets)
        add = self._add_classes if self._reading.kind == "classes" else self._add_each
        count = add(self._reading, *self._reading.shaped(outputs, targets))
        self._counted += count
        return count

    def evaluation(self) -> Evaluation:
        if (reading := self._reading) is None or not (count := self._counted):
            return Evaluation(Scores(), 0)
        if not self._outputs:
            surprise = self._surprise / count
            perplexity = exp(surprise) if self._is_text and surprise < _LARGEST_EXPONENT else None
            return Evaluation(Scores(accuracy=self._right / count, perplexity=perplexity), count)
        if reading.kind == "classes":
            return self._of_one_class_each(torch.cat(self._outputs), torch.cat(self._targets))
        is_one_each = all(part.shape[1] == 1 for part in self._outputs)
        outputs, targets = map(_joined, (self._outputs, self._targets))
        counted = reading.counts(targets)
        if reading.kind == "values":
            scores = Scores(r2=_r2(outputs, targets, counted))
            rows = {"outputs": outputs[counted].numpy(), "targets": targets[counted].numpy()}
            return Evaluation(scores, count, **rows if is_one_each else {})
        if is_one_each:
            log_odds = log_odds_of(reading.logits(outputs[counted])[:, None])
            return self._of_one_class_each(log_odds, (targets[counted] > 0.5).long())
        answers = zip(outputs.numpy().T, (targets > 0.5).numpy().T, counted.numpy().T, strict=True)
        auc = _mean(curves.auc, (curves.by_level(s[kept], yes[kept]) for s, yes, kept in answers))
        return Evaluation(Scores(accuracy=self._right / count, auc=auc), count)

    def _add_classes(self, reading: Reading, outputs: Tensor, targets: Tensor) -> int:
        targets = targets.argmax(1) if targets.is_floating_point() else targets
        # A loss of the user's own may skip targets that are no class.
        counted = (targets >= 0) & (targets < outputs.shape[1]) & reading.counts(targets)
        rows, classes = reading.logits(outputs).movedim(1, -1)[counted], targets[counted]
        chosen = chosen_classes(rows, self._threshold)
        self._right += int((chosen == classes).sum())
        if outputs.ndim == 2:
            self._outputs.append(log_odds_of(rows).cpu())
            self._targets.append(classes.cpu())
            self._chosen.append(chosen.cpu())
        elif outputs.ndim == 3 and (reading.axis == -1 or reading.shift):
            self._is_text = True
            self._surprise += float(functional.cross_entropy(rows, classes, reduction="sum"))
        return len(classes)

    def _add_each(self, reading: Reading, outputs: Tensor, targets: Tensor) -> int:
        outputs, targets = (part.reshape(len(part), -1).cpu() for part in (outputs, targets))
        self._outputs.append(outputs)
        self._targets.append(targets)
        counted = reading.counts(targets)
        if reading.kind == "yes-or-no":
            chosen = chosen_classes(reading.logits(outputs[counted])[:, None], self._threshold)
            self._right += int((chosen == (targets[counted] > 0.5)).sum())
            self._chosen.append(chosen)
        return int(counted.sum())

    def _of_one_class_each(self, all_log_odds: Tensor, classes: Tensor) -> Evaluation:
        log_odds, labels = all_log_odds.numpy(), classes.numpy()
        present, counts = np.unique(labels, return_counts=True)

        def curves_of(wanted: Iterable[int]) -> Iterable[_Curve]:
            return (curves.by_level(log_odds[:, c], labels == c) for c in wanted)

        rarest = int(counts.argmin())
        # Of two classes, each has the other's AUC, and only the rare one's precision is telling.
        telling = present[[rarest]] if log_odds.shape[1] == 2 else present
        scores = Scores(
            accuracy=self._right / len(labels), auc=_mean(curves.auc, curves_of(telling))
        )
        if curves.is_rare(counts):
            is_right = torch.cat(self._chosen).numpy() == labels
            recalls = np.bincount(labels, is_right)[present] / counts
            scores = replace(
                scores,
                balanced_accuracy=float(recalls.mean()),
                average_precision=_mean(curves.average_precision, curves_of(telling)),
                recall=float(recalls[rarest]),
            )
        return Evaluation(scores, len(labels), log_odds, labels)


def _joined(parts: list[Tensor]) -> Tensor:
    """Joins batches of rows. Rows that differ in length become one column."""
    is_ragged = len({part.shape[1] for part in parts}) > 1
    return torch.cat([part.reshape(-1, 1) for part in parts] if is_ragged else parts)


def _r2(outputs: Tensor, targets: Tensor, counted: Tensor) -> float | None:
    mean = targets.where(counted, 0).sum(0) / counted.sum(0)
    residual, total = (((v - targets)[counted]).square().sum() for v in (outputs, mean))
    return finite(float(1 - residual / total))


def _mean(area: Callable[..., float | None], each: Iterable[_Curve]) -> float | None:
    """Averages an area over the curves that have both positives and negatives."""
    areas = [found for curve in each if (found := area(*curve)) is not None]
    return fmean(areas) if areas else None
