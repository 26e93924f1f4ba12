"""The question that sites answer about each committed model, on the rows that they keep back.

The scores are sums, which a hostile site can falsify, so nothing is decided by them alone. The best
model is a majority's choice, and the threshold stays between those of honest sites.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from math import exp, log
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fl_chain import curves
from fl_chain.protocol import codec
from fl_chain.scores import Evaluation, Scores
from fl_chain.sharing.field import Integers
from fl_chain.tallies.form import BINS, LARGEST, SEGMENTS, Answer, Form, Totals, median, trimmed

# With more rows than this, a site's curves could be longer than their form allows.
MAX_ROWS = 2**19
# With more classes, the AUC is the sites' mean.
_MAX_CLASSES = 32
# Two classes have one curve, of this many segments. A threshold is a cut between two of them.
_CUTS = 64
_EVEN_CUT, _OUTER_CUTS = _CUTS // 2, 8
# Log odds of this size are halfway to a curve's end.
_HALFWAY = 4
_FEWEST_SEGMENTS_FOR_PRECISION = 16
_UNIT = 2**16
_LARGEST_EXPONENT = 700
# The means that are pooled; the last is `stop.metric`, if that is the user's own.
_MEANS = ("loss", "accuracy", "auc", "r2", "perplexity", "own")
# What the pooled R² needs. Each of these sums has a second, of the sites that could give it.
_MOMENTS = ("targets", "squares", "errors")
# Without the whole panel, each site places one score among these levels. A loss is the last resort,
# as a classifier's says much of a site's mix of classes.
_STAND_INS = {
    "auc": np.arange(0.01, 1, 0.02),
    "r2": np.arange(-0.99, 1, 0.02),
    "loss": 2 ** (np.arange(-128, 128) / 8),
}

FORM = Form(
    # Whether the model is better than the best so far, the site's cut and the count of classes;
    # then which score stands in, if any, and its level.
    choices=(2, _CUTS, _MAX_CLASSES + 1, len(_STAND_INS) + 1, max(map(len, _STAND_INS.values()))),
    stand_ins=2,
    counts=1 + 2 * len(_MEANS + _MOMENTS) + _MAX_CLASSES,
    has_curves=True,
)


@dataclass(frozen=True, kw_only=True)
class Validation:
    """How a model did on the rows that `sites` sites keep back.

    `pooled` scores are those of all these rows together; otherwise there is one, the middle sites'.
    `threshold` is the probability above which to predict the second of two classes, or None for a
    half. `is_best` says that most sites find the model better than the best before it.
    """

    scores: Scores
    sites: int
    pooled: bool
    threshold: float | None = None
    is_best: bool = False

    @classmethod
    def decode(cls, report: bytes) -> "Validation":
        """Reads the report on the chain. Raises `Refusal` if it is malformed."""
        return codec.loads(cls, report)

    def encode(self) -> bytes:
        """The report for the chain, without the scores that are unknown."""
        version, fields = json.loads(codec.dumps(self))
        fields["scores"] = {k: v for k, v in fields["scores"].items() if v not in (None, {})}
        return json.dumps([version, fields], separators=(",", ":")).encode()

    @classmethod
    def load(cls, entry: dict[str, Any]) -> Self:
        """Reads what `dataclasses.asdict` made of one."""
        return cls(**{**entry, "scores": Scores(**entry["scores"])})

    def __str__(self) -> str:
        parts = self.scores.shown() or ["no scores"]
        parts += [] if self.threshold is None else [f"threshold {self.threshold:.3g}"]
        whose = f"{self.sites} sites" if self.pooled else f"the middle of {self.sites} sites"
        return f"{', '.join(parts)} ({whose}" + "; most find it the best yet" * self.is_best + ")"


def threshold_of(evaluation: Evaluation) -> float | None:
    """The threshold that one site would choose for itself."""
    return _threshold(_own_cut(evaluation))


def answer(evaluation: Evaluation, is_better: bool, own: float | None) -> Answer:
    """A site's answer, from its rows. `own` is the user's own score, if the run stops by one."""
    classes, right = _classes(evaluation), np.zeros(_MAX_CLASSES, np.int64)
    if classes and (log_odds := evaluation.log_odds) is not None:
        assert evaluation.labels is not None
        hits = evaluation.labels[log_odds.argmax(1) == evaluation.labels]
        right = np.bincount(hits, minlength=_MAX_CLASSES)
    sums = [*_weighted_means(evaluation, own), *_moments(evaluation)]
    return Answer(
        choices=(int(is_better), _own_cut(evaluation), classes, *_stand_in(evaluation)),
        counts=[evaluation.count, *(n for total in sums for n in _fixed(total)), *right.tolist()],
        curves=_curves(evaluation),
    )


def conclude(totals: Totals, hostile: int, is_first: bool, own_name: str | None) -> Validation:
    """Turns the sums into the model's scores, and decides on it. It takes any counts at all."""
    (_, better), cuts, classes = totals.histograms[0], *totals.histograms[1:3]
    cut = median(cuts)
    if totals.pooled:
        scores, count = _pooled(totals, own_name), median(classes)
        right = np.array(totals.counts[-_MAX_CLASSES:], float)
        if count == 2:
            positives, negatives, _ = np.maximum(totals.segments[:, :_CUTS], 0)
            if curves.is_rare([negatives.sum(), positives.sum()]):
                middle = trimmed(cuts, hostile)
                cut = min(max(curves.best_cut(positives, negatives) or cut, middle[0]), middle[-1])
            right = np.array([negatives[:cut].sum(), positives[cut:].sum()], float)
        if count >= 2:
            scores = _by_class(scores, totals.segments, right[:count])
    else:
        kinds, levels = totals.histograms[-2:]
        scores = _of_middle_sites(kinds, levels, hostile)
    return Validation(
        scores=_rounded(scores),
        sites=totals.pooled or totals.sites,
        pooled=bool(totals.pooled),
        threshold=_threshold(cut),
        is_best=is_first or 2 * int(better) > totals.sites,
    )


def _classes(evaluation: Evaluation) -> int:
    """The count of classes, or 0 where there are no curves."""
    count = 0 if evaluation.log_odds is None else evaluation.log_odds.shape[1]
    return count if 2 <= count <= _MAX_CLASSES else 0


def _segments_each(classes: int) -> int:
    return min(_CUTS, SEGMENTS // classes)


def _levels(log_odds: NDArray[Any], count: int) -> Integers:
    """Sorts log odds of any size into so many levels, which are finest around zero."""
    values = np.nan_to_num(np.asarray(log_odds, np.float64), posinf=1e9, neginf=-1e9)
    places = (1 + values / (_HALFWAY + np.abs(values))) / 2
    return np.asarray(np.minimum(places * count, count - 1), np.int64)


def _threshold(cut: int) -> float | None:
    if cut == _EVEN_CUT:
        return None
    place = 2 * min(max(cut, _OUTER_CUTS), _CUTS - _OUTER_CUTS) / _CUTS - 1
    return round(1 / (1 + exp(-_HALFWAY * place / (1 - abs(place)))), 9)


def _curves(evaluation: Evaluation) -> Integers:
    """Counts the positives and the negatives in each bin. Two classes need only the second's."""
    counts, classes = np.zeros(2 * SEGMENTS * BINS, np.int64), _classes(evaluation)
    if classes and evaluation.log_odds is not None:
        bins = _segments_each(classes) * BINS
        for place, class_ in enumerate([1] if classes == 2 else range(classes)):
            levels = place * bins + _levels(evaluation.log_odds[:, class_], bins)
            is_negative = np.asarray(evaluation.labels != class_)
            counts += np.bincount(levels + len(counts) // 2 * is_negative, minlength=len(counts))
    return counts.reshape(2, SEGMENTS, BINS)


def _own_cut(evaluation: Evaluation) -> int:
    """The cut of the best balanced accuracy, if the model predicts one of two classes only rarely.

    It goes by the predictions and not by the labels, whose mix is constant at a site.
    """
    if _classes(evaluation) != 2 or evaluation.log_odds is None:
        return _EVEN_CUT
    positives, negatives = _curves(evaluation)[:, :_CUTS].sum(2)
    predicted = (positives + negatives).reshape(2, -1).sum(1)
    if predicted.all() and not curves.is_rare(predicted):
        return _EVEN_CUT
    cut = curves.best_cut(positives, negatives)
    if cut is None or not 0 < cut < _CUTS:  # without both classes, the usual score must do
        cut = int(_levels(np.nan_to_num(evaluation.log_odds[:, 1]).mean(), _CUTS)) + 1
    return min(max(cut, _OUTER_CUTS), _CUTS - _OUTER_CUTS)


def _stand_in(evaluation: Evaluation) -> tuple[int, int]:
    """Which score stands in, and the level nearest to it. That a site has no AUC or R² would show
    that its labels are all alike, so it then gives what the model expects, or what chance would."""
    auc, r2 = evaluation.scores.auc, evaluation.scores.r2
    if auc is None and evaluation.log_odds is not None:
        expected = (1 + np.tanh(np.sort(evaluation.log_odds[:, -1]) / 2)) / 2
        auc = curves.auc(expected, 1 - expected) or 0.5
    if r2 is None and evaluation.targets is not None:
        r2 = 0
    own = {"auc": auc, "r2": r2, "loss": evaluation.scores.loss}
    for kind, (name, levels) in enumerate(_STAND_INS.items()):
        if (score := own[name]) is not None:
            return kind, int(np.abs(levels - score).argmin())
    return len(_STAND_INS), 0


def _of_middle_sites(kinds: Integers, levels: Integers, hostile: int) -> Scores:
    if (kind := median(kinds)) == len(_STAND_INS):
        return Scores()
    name, values = list(_STAND_INS.items())[kind]
    middle: dict[str, Any] = {name: values.take(trimmed(levels, hostile), mode="clip").mean()}
    return Scores(**middle)


def _weighted_means(evaluation: Evaluation, own: float | None) -> list[float | None]:
    """`_MEANS` times the count of examples, but for those that the curves or the moments give."""
    scores = evaluation.scores
    accuracy, auc = (None, None) if _classes(evaluation) else (scores.accuracy, scores.auc)
    r2 = scores.r2 if evaluation.targets is None else None
    surprise = log(scores.perplexity) if scores.perplexity else None
    means = scores.loss, accuracy, auc, r2, surprise, own
    return [None if mean is None else mean * evaluation.count for mean in means]


def _moments(evaluation: Evaluation) -> list[float | None]:
    if evaluation.targets is None or evaluation.outputs is None:
        return [None] * len(_MOMENTS)
    targets = evaluation.targets.astype(np.float64)
    errors = evaluation.outputs - targets
    return [targets.sum(), targets @ targets, errors @ errors]


def _fixed(total: float | None) -> tuple[int, int]:
    """A sum in fixed point, and a 1; zeros for one that is unknown or huge. With the site's rows in
    place of that 1, a site that lacks one score would show them."""
    fits = total is not None and abs(total) * _UNIT < LARGEST / 2
    return (round((total or 0) * _UNIT), 1) if fits else (0, 0)


def _pooled(totals: Totals, own_name: str | None) -> Scores:
    """The scores that every site of the panel gave a sum for."""
    examples, *rest = totals.counts
    means = {
        name: total / _UNIT / examples
        for name, total, sites in zip(_MEANS + _MOMENTS, rest[0::2], rest[1::2], strict=False)
        if sites == totals.pooled and examples > 0
    }
    r2, perplexity = means.get("r2"), None
    if means.keys() >= set(_MOMENTS) and (spread := means["squares"] - means["targets"] ** 2) > 0:
        r2 = 1 - means["errors"] / spread
    if means.get("perplexity", _LARGEST_EXPONENT) < _LARGEST_EXPONENT:
        perplexity = exp(means["perplexity"])
    return Scores(
        loss=means.get("loss"),
        accuracy=means.get("accuracy"),
        auc=means.get("auc"),
        r2=r2,
        perplexity=perplexity,
        metrics={own_name: means.get("own")} if own_name else {},
    )


def _by_class(scores: Scores, segments: Integers, right: NDArray[np.float64]) -> Scores:
    """Replaces means by the pooled rows' own scores. `right` counts each class's right rows."""
    classes, each = len(right), _segments_each(len(right))
    lines = np.maximum(segments[:, : each * (1 if classes == 2 else classes)], 0).astype(float)
    positives, negatives, ranks = lines.reshape(3, -1, each)
    sizes = np.array([negatives.sum(), positives.sum()]) if classes == 2 else positives.sum(1)
    if not (present := sizes > 0).any():
        return scores
    areas = [
        coarse + (own - p * n).sum() / (2 * p.sum() * n.sum())
        for p, n, own in zip(positives, negatives, ranks, strict=True)
        if (coarse := curves.auc(p, n)) is not None
    ]
    scores = replace(scores, accuracy=right.sum() / sizes.sum(), auc=_average(areas))
    if not curves.is_rare(sizes):
        return scores
    recalls, rarest = right[present] / sizes[present], int(sizes[present].argmin())
    if classes == 2 and rarest == 0:
        positives, negatives = negatives[:, ::-1], positives[:, ::-1]
    # A segment's rows are taken to be evenly mixed, and not all tied.
    spread = zip(positives.repeat(BINS, 1), negatives.repeat(BINS, 1), strict=True)
    precisions = [curves.average_precision(p, n) for p, n in spread]
    is_fine = each >= _FEWEST_SEGMENTS_FOR_PRECISION
    return replace(
        scores,
        balanced_accuracy=recalls.mean(),
        recall=recalls[rarest],
        average_precision=_average(precisions) if is_fine else None,
    )


def _average(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _rounded(scores: Scores) -> Scores:
    """Keeps six digits, so that edges vote alike whatever their machines' last digits are."""

    def rounded(name: str, value: float | None) -> float | None:
        if value is None:
            return None
        is_fraction = name not in ("loss", "r2", "perplexity", "")
        return float(f"{min(max(value, 0), 1) if is_fraction else value:.6g}")

    fields = asdict(scores)
    metrics = {name: rounded("", value) for name, value in fields.pop("metrics").items()}
    return Scores(**{name: rounded(name, value) for name, value in fields.items()}, metrics=metrics)
