"""Makes and checks claims. A claim reveals some of a key's triggers, so that anyone can check them
against the chain and a suspect."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fl_chain.chain.watermarks import Binding, Mark, Reveal, WatermarksContract
from fl_chain.errors import InputError, Reverted
from fl_chain.watermark.key import Key, input_hash
from fl_chain.watermark.verification import Finding, Predict, hits_of

_FORMAT = 1


@dataclass(frozen=True)
class Claim:
    """A consecutive run of revealed triggers, from the index `first` on, with their salts and
    Merkle proofs.

    `mark` is the mark's id in the contract, and `binding` names the committed model whose hash
    fixes the labels.
    """

    mark: int
    binding: Binding
    first: int
    inputs: NDArray[np.float32]
    salts: list[bytes]
    proofs: list[list[bytes]]

    @property
    def reveals(self) -> list[Reveal]:
        """The revealed triggers as the contract takes them, with each input as its hash."""
        return list(map(Reveal, map(input_hash, self.inputs), self.salts, self.proofs))

    def dumps(self) -> str:
        triggers = [
            {"input": x.tolist(), "salt": salt.hex(), "proof": [step.hex() for step in proof]}
            for x, salt, proof in zip(self.inputs, self.salts, self.proofs, strict=True)
        ]
        bound = {"round": self.binding.round, "model_hash": self.binding.model_hash.hex()}
        head = {"format": _FORMAT, "mark": self.mark, **bound, "first": self.first}
        return json.dumps({**head, "triggers": triggers}) + "\n"

    @classmethod
    def load(cls, path: Path) -> "Claim":
        try:
            document = json.loads(path.read_text("utf-8-sig"))
            if document["format"] != _FORMAT:
                raise ValueError(f"its format is {document['format']}, so upgrade fl-chain")
            triggers = document["triggers"]
            numbers = [document[name] for name in ("mark", "round", "first")]
            if not triggers or not all(type(n) is int and 0 <= n < 2**64 for n in numbers):
                raise ValueError("it reveals nothing, or a number in it is not a count")
            return cls(
                document["mark"],
                Binding(document["round"], _parse_hash(document["model_hash"])),
                document["first"],
                np.array([trigger["input"] for trigger in triggers], np.float32),
                [_parse_hash(trigger["salt"]) for trigger in triggers],
                [list(map(_parse_hash, trigger["proof"])) for trigger in triggers],
            )
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"cannot read {path} as a claim: {error!r}") from None


def make_claim(key: Key, watermarks: WatermarksContract, predict: Predict, first: int = 0) -> Claim:
    """Makes a claim that reveals the fewest triggers, from `first` on, that prove the mark in the
    suspect `predict`. Raises `InputError` if even all of those do not."""
    mark, binding = watermarks.find(key.owner, key.root), watermarks.bound(key.owner, key.root)
    hits = hits_of(predict, key.inputs, key.labels(binding.model_hash))
    for end in range(first + 1, key.triggers + 1):
        if _finding(mark, hits[first:end]).verified:
            proofs = [key.proof(index) for index in range(first, end)]
            return Claim(
                mark.id, binding, first, key.inputs[first:end], key.salts[first:end], proofs
            )
    raise InputError(f"this model does not bear the claim out: {_finding(mark, hits[first:])}")


def deployment_of(claim: Claim, deployments: Sequence[WatermarksContract]) -> int:
    """Which of an upgraded federation's contracts a claim is for: the first that accepts its
    triggers, or else the last."""
    for place, watermarks in enumerate(deployments[:-1]):
        with suppress(Reverted):
            watermarks.labels(claim.mark, claim.binding, claim.first, claim.reveals)
            return place
    return len(deployments) - 1


def check_claim(
    claim: Claim, watermarks: WatermarksContract, suspect: Callable[[Sequence[int], int], Predict]
) -> tuple[Mark, Finding]:
    """Checks a claim against the chain, and then tests a suspect on its triggers.

    The contract checks the revealed triggers and works out their labels, or raises `Reverted`.
    `suspect` builds the prediction function from an input's shape and the count of classes.
    """
    labels = watermarks.labels(claim.mark, claim.binding, claim.first, claim.reveals)
    mark = watermarks.mark(claim.mark)
    predict = suspect(claim.inputs.shape[1:], mark.classes)
    return mark, _finding(mark, hits_of(predict, claim.inputs, labels))


def _finding(mark: Mark, hits: list[bool]) -> Finding:
    """Judges the hits of a claim, allowing for the claimant's choices: it picks the run of triggers
    that suits it, and may have registered every earlier mark too."""
    tries = mark.triggers * (mark.triggers + 1) // 2 * (mark.id + 1)
    return Finding.of(sum(hits), len(hits), mark.classes, tries)


def _parse_hash(text: str) -> bytes:
    if len(word := bytes.fromhex(text)) != 32:
        raise ValueError("a hash is not 32 bytes long")
    return word
