"""Lists the attacks and the rules under the names that settings use."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fl_chain.config.functions import load_function, name_of
from fl_chain.lab import adaptive, classic, fang, patient, plaintext, twin, whitebox
from fl_chain.lab.defence import Defence
from fl_chain.lab.view import Attack
from fl_chain.protocol.rules import RULES

ATTACKS: dict[str, Attack] = {
    "absent": classic.absent,
    "label-flip": classic.label_flip,
    "sign-flip": classic.sign_flip,
    "gaussian": classic.gaussian,
    "ipm": classic.ipm,
    "alie": classic.alie,
    "min-max": classic.min_max,
    "min-sum": classic.min_sum,
    "mimic": classic.mimic,
    "backdoor": classic.backdoor,
    "quiet-backdoor": classic.quiet_backdoor,
    "fang-gaussian": fang.fitted_gaussian,
    "fang-krum": fang.krum_full,
    "fang-krum-partial": fang.krum_partial,
    "fang-trim": fang.trim_full,
    "fang-trim-partial": fang.trim_partial,
    "adaptive-alie": adaptive.alie,
    "adaptive-ipm": adaptive.ipm,
    "pull-back": adaptive.pull_back,
    "against-mean": adaptive.against_mean,
    "along-deviation": adaptive.along_deviation,
    "towards-outlier": adaptive.towards_outlier,
    "tiny-norm": adaptive.tiny_norm,
    "disguise": whitebox.disguise,
    "masked-flip": patient.masked_flip,
    "on-off": patient.on_off,
    "come-and-go": patient.come_and_go,
    "sleeper": patient.sleeper,
    "newcomer": patient.newcomer,
    "planner": patient.planner,
    "single-out": patient.single_out,
}

# Reasons why a rule cannot run privately, for `Defence.not_private`.
_ONE_UPDATE = "its result is one client's update, which opening would reveal"
_COORDINATES = "it compares the updates coordinate by coordinate, and the contract sees distances"
_NO_CONTRACT = "no contract implements it"
_VALIDATES = "it tests a model without each update in turn, and a round opens only one sum"

_PLAINTEXT = [
    Defence("fedavg", plaintext.fedavg, True, "it has no crowd floor; its private form is mean"),
    Defence("krum", plaintext.krum, True, _ONE_UPDATE),
    Defence("krum-plain", plaintext.krum_plain, True, _ONE_UPDATE),
    Defence("multi-krum-float", plaintext.multi_krum, True, "its private form is multi-krum"),
    Defence("nnm", plaintext.nnm, True, _NO_CONTRACT),
    Defence("caf", plaintext.caf, True, f"{_NO_CONTRACT}; spectral is built on it"),
    Defence("trimmed-mean", plaintext.trimmed_mean, False, _COORDINATES),
    Defence("median", plaintext.median, False, _COORDINATES),
    Defence("bulyan", plaintext.bulyan, False, _COORDINATES),
]
_REJECTING = [
    Defence(
        name + suffix, plaintext.rejecting(base, by_error=error, by_loss=loss), False, _VALIDATES
    )
    for name, error, loss in (("err", True, False), ("lfr", False, True), ("union", True, True))
    for suffix, base in (
        ("", plaintext.trimmed_mean),
        ("-krum", plaintext.krum_plain),
        ("-median", plaintext.median),
    )
]
_PRIVATE = [
    Defence(name, partial(twin.aggregate, rule), True, None) for name, rule in RULES.items()
]

DEFENCES = {defence.name: defence for defence in (*_PRIVATE, *_PLAINTEXT, *_REJECTING)}


def find_attack(given: str | Attack) -> Attack | None:
    """The attack that the setting `attack.name` names or holds."""
    if given == "none":
        return None
    return ATTACKS.get(name_of(given)) or load_function("attack.name", given, ["none", *ATTACKS])


def find_defence(given: str | Callable[..., Any]) -> Defence:
    """The rule that the setting `rule` names or holds, to be run in plaintext."""
    name = name_of(given)
    return DEFENCES.get(name) or Defence(name, load_function("rule", given, DEFENCES))
