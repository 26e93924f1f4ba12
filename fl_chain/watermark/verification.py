"""Tests whether a suspect carries a mark, from its predictions alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from math import comb
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.watermark.key import Key
from fl_chain.watermark.key_file import OwnedKey

# A mark is verified when its p-value is below this.
THRESHOLD = 2.0**-40

# A suspect: it maps a batch of inputs to each one's class, or to its scores.
Predict = Callable[[torch.Tensor], Any]


@dataclass(frozen=True)
class Finding:
    """The result of testing a suspect: of `triggers` tried, `hits` got their label, and `p_value`
    bounds the chance that an unmarked model does as well."""

    hits: int
    triggers: int
    p_value: float
    verified: bool

    @classmethod
    def of(cls, hits: int, triggers: int, classes: int, tries: int = 1) -> "Finding":
        """Judges a count of hits. `tries` is how many such tests the claimant could have chosen
        among, and multiplies the p-value."""
        p_value = min(float(tries * chance(hits, triggers, classes)), 1.0)
        return cls(hits, triggers, p_value, p_value < THRESHOLD)

    def __str__(self) -> str:
        verdict = "verified" if self.verified else "not verified"
        return f"{self.hits} of {self.triggers} triggers, p = {self.p_value:.1e}, {verdict}"


def chance(hits: int, triggers: int, classes: int) -> Fraction:
    """Returns the probability of at least `hits` hits, for any model that is independent of the
    uniformly random labels."""
    ways = (comb(triggers, k) * (classes - 1) ** (triggers - k) for k in range(hits, triggers + 1))
    return Fraction(sum(ways), classes**triggers)


def hits_of(predict: Predict, inputs: NDArray[np.float32], labels: Sequence[int]) -> list[bool]:
    """Asks a suspect about the triggers, and tells for each whether it gave the label. The suspect
    may answer with classes, with scores, or with one logit or probability for each input."""
    try:
        with torch.no_grad():
            answer = predict(torch.from_numpy(inputs.copy()))
        answer = torch.as_tensor(getattr(answer, "logits", answer)).cpu().reshape(len(inputs), -1)
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            f"the suspect must give a class, or scores, for each of a batch of shape "
            f"{inputs.shape}: {error}"
        ) from error
    if answer.shape[1] > 1:
        classes = answer.argmax(1)
    elif answer.is_floating_point() and not bool((answer == answer.round()).all()):
        is_probability = bool(((answer >= 0) & (answer <= 1)).all())
        classes = answer[:, 0] > 0.5 * is_probability
    else:
        classes = answer[:, 0]
    return [int(found) == label for found, label in zip(classes.tolist(), labels, strict=True)]


def verify(predict: Predict, key: Key, model_hash: bytes) -> Finding:
    """Tests a suspect on all of a key's triggers. `model_hash` is the one that fixes their
    labels."""
    hits = hits_of(predict, key.inputs, key.labels(model_hash))
    return Finding.of(sum(hits), key.triggers, key.classes)


def findings(owners: Iterable[OwnedKey], bound: bytes, predict: Predict) -> list[dict[str, Any]]:
    """Tests a model for each owner's mark, and gives each `Finding` as a dictionary."""
    return [{"client": o.client, **asdict(verify(predict, o.key, bound))} for o in owners]
