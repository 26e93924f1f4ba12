"""Makes and checks claims. A claim reveals some of a key's triggers, so that anyone can check them
against the chain and a suspect. docs/watermarks.md has the argument for its p-value."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fl_chain.chain.watermarks import Binding, Mark, WatermarksContract
from fl_chain.errors import FalseClaim, InputError, Reverted
from fl_chain.protocol.identity import Identity
from fl_chain.watermark.key import MAX_CLASSES, Key
from fl_chain.watermark.revealed import Triggers, parse_count, parse_hash
from fl_chain.watermark.verification import THRESHOLD, Finding, Predict, Scores, ask, judge
from fl_chain.watermark.version1 import Version1Key, Version1Triggers

# A new claim aims this far below the threshold, as another machine may round a score otherwise.
_ROOM = 2.0**-8
# It tries this many lengths.
_LENGTHS = 64


@dataclass(frozen=True)
class Claim:
    """Some `triggers` of the mark that has the id `mark` in the contract. `binding` names the
    committed model whose hash fixes their labels."""

    mark: int
    binding: Binding
    triggers: Triggers | Version1Triggers

    @property
    def is_of_version_1(self) -> bool:
        return isinstance(self.triggers, Version1Triggers)

    def dumps(self) -> str:
        bound = {"round": self.binding.round, "model_hash": self.binding.model_hash.hex()}
        head = {"format": self.triggers.FORMAT, "mark": self.mark, **bound}
        return json.dumps(head | self.triggers.document()) + "\n"

    @classmethod
    def load(cls, path: Path) -> "Claim":
        try:
            document = json.loads(path.read_text("utf-8-sig"))
            if document["format"] not in (Triggers.FORMAT, Version1Triggers.FORMAT):
                raise ValueError(f"its format is {document['format']}, so upgrade fl-chain")
            kind = Triggers if document["format"] == Triggers.FORMAT else Version1Triggers
            binding = Binding(parse_count(document["round"]), parse_hash(document["model_hash"]))
            return cls(parse_count(document["mark"]), binding, kind.parse(document))
        except (OSError, ValueError, LookupError, TypeError, InputError) as error:
            raise InputError(f"cannot read {path} as a claim: {error!r}") from None

    def publish(self, watermarks: WatermarksContract, sender: Identity) -> None:
        """Reveals its triggers on the chain too."""
        self.triggers.publish(watermarks, sender, self.mark, self.binding)


def make_claim(key: Key, watermarks: WatermarksContract, predict: Predict, first: int = 0) -> Claim:
    """Makes a claim that reveals about the fewest triggers, from `first` on, that prove the mark in
    the suspect `predict`. Raises `InputError` if even all of those do not."""
    mark, binding = watermarks.find(key.owner, key.root), watermarks.bound(key.owner, key.root)
    if (left := key.triggers - first) < 1:
        raise InputError(f"the key has only {key.triggers} triggers, numbered from 0")
    scores = ask(predict, key.inputs[first:], key.classes)
    labels, tried = key.labels(binding.model_hash)[first:], list[tuple[Finding, Claim]]()
    for count in sorted({-(-left * step // _LENGTHS) for step in range(1, _LENGTHS + 1)}):
        if isinstance(key, Version1Key):
            claim = Claim(mark.id, binding, Version1Triggers.of(key, first, count))
        else:
            claim = Claim(mark.id, binding, Triggers.of(key, first, count))
        tried.append((_finding(claim, mark, scores[:count], labels[:count]), claim))
        if tried[-1][0].p_value < _ROOM * THRESHOLD:
            break
    best, claim = min(tried, key=lambda pair: pair[0].p_value)
    if not best.verified:
        raise InputError(
            f"this model does not bear the claim out: {tried[-1][0]}. A claim needs a stronger "
            "mark than `verify` does, as its p-value counts every choice that a claimant has"
        )
    return claim


def deployment_of(claim: Claim, deployments: Sequence[WatermarksContract]) -> int:
    """Which of an upgraded federation's contracts a claim is for: the first that has its triggers,
    or else the last."""
    for place, watermarks in enumerate(deployments[:-1]):
        with suppress(FalseClaim):
            _mark_and_labels(claim, watermarks)
            return place
    return len(deployments) - 1


def check_claim(
    claim: Claim, watermarks: WatermarksContract, suspect: Callable[[Sequence[int], int], Predict]
) -> tuple[Mark, Finding]:
    """Checks a claim against the chain, or raises `FalseClaim`, and then tests a suspect on its
    triggers. `suspect` builds the prediction function from an input's shape and the count of
    classes."""
    mark, labels = _mark_and_labels(claim, watermarks)
    inputs = claim.triggers.inputs
    scores = ask(suspect(inputs.shape[1:], mark.classes), inputs, mark.classes)
    return mark, _finding(claim, mark, scores, labels)


def _mark_and_labels(claim: Claim, watermarks: WatermarksContract) -> tuple[Mark, list[int]]:
    """The proof and the labels are worked out here, as the contract may be the claimant's own."""
    try:
        mark = watermarks.mark(claim.mark)
    except Reverted:
        raise FalseClaim(f"no mark {claim.mark} is registered") from None
    if claim.is_of_version_1 and not watermarks.is_of_version_1:
        raise FalseClaim("it has the format of version 1, and is not for a contract of version 1")
    if not 2 <= mark.classes <= MAX_CLASSES:
        raise FalseClaim(f"mark {mark.id} has {mark.classes:,} classes, which no key can have")
    if watermarks.binding(mark) != claim.binding:
        raise FalseClaim(f"its model is not the first that was committed after mark {mark.id}")
    return mark, claim.triggers.labels(mark, claim.binding.model_hash)


def _finding(claim: Claim, mark: Mark, scores: Scores, labels: Sequence[int]) -> Finding:
    """Judges a claim, and allows for the claimant's choices: of its triggers, of its mark among all
    that are registered, and of the round that fixed the labels, had it aborted the ones before."""
    tries = _nth(mark.id + 1) * _nth(claim.binding.round - mark.after_round)
    return judge(scores, labels, claim.triggers.FORMAT, tries * claim.triggers.choices(mark))


def _nth(number: int) -> int:
    """Weighs the choice of one in an endless list. The inverses of these weights add up to 1."""
    return number * (number + 1)
