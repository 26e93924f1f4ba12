"""The types of `simulate`'s keywords, for editors and type checkers.

Each mirrors a section of the settings, which does the checking; a test holds their keys equal.
Wherever a setting takes `module:function`, its keyword takes the function itself too.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike

from fl_chain.lab.defence import Aggregate, Context
from fl_chain.lab.view import Attack
from fl_chain.protocol.encoding import Floats


class TrainKeywords(TypedDict, total=False):
    optimiser: str | Callable[..., Any]
    rate: float
    momentum: float
    weight_decay: float
    batch: int
    epochs: int
    steps: int | None
    proximal: float | None
    schedule: str | Callable[[int, int], float] | None
    horizon: int | None
    loss: str | Callable[..., Any]
    outputs: Literal["logits", "probabilities"] | None
    class_axis: Literal[1, -1] | None
    ignore_index: int | None
    collate: str | Callable[[list[Any]], Any] | None
    step: str | Callable[[Any, Any], Any] | None
    evaluate: str | Callable[[Any, Any], Mapping[str, Any]] | None
    function: str | Callable[..., Any] | None
    device: str


class ServerKeywords(TypedDict, total=False):
    momentum: float
    rate: float
    forget_step: int | None


class StopKeywords(TypedDict, total=False):
    patience: int | None
    metric: str | None
    goal: Literal["min", "max"] | None


class FlowerKeywords(TypedDict, total=False):
    client: str | Path | Callable[..., Any] | None
    config: Mapping[str, bool | int | float | str]
    node: Mapping[str, bool | int | float | str]


class AttackKeywords(TypedDict, total=False):
    name: str | Attack
    fraction: float
    samples: float | None


class WatermarkKeywords(TypedDict, total=False):
    owners: int
    method: Literal["spread", "least-norm", "step-by-step", "mixed"]
    strength: float
    triggers: int | None


class LeakageKeywords(TypedDict, total=False):
    kappa: float | None
    channel: Literal["natural", "white", "personalised", "parameters"]
    weights: ArrayLike | None
    fresh: bool
    budget: float | None


class PrivacyKeywords(TypedDict, total=False):
    epsilon: float | None
    delta: float
    clip: float


class Keywords(TypedDict, total=False):
    """Every setting but `model` and `data.*`, which `simulate` takes as arguments."""

    clients: int
    invited: int | None
    edges: int
    colluding_edges: int
    faulty_edges: int | None
    hostile_clients: int | None
    confirmations: int
    rule: str | Callable[[Floats, Context], Floats | Aggregate]
    distances: Literal["public", "sealed"]
    private: bool
    sizes: Sequence[int] | Literal["equal"] | None
    ray: str | None
    track: str | Sequence[str] | None
    rounds: int
    seed: int
    task: Literal["auto", "classification", "regression"]
    validation: float | None
    tallies: str | Sequence[str] | None
    stop: StopKeywords
    train: TrainKeywords | Callable[..., Any]
    server: ServerKeywords
    flower: FlowerKeywords
    attack: AttackKeywords | Attack
    watermark: WatermarkKeywords
    leakage: LeakageKeywords
    privacy: PrivacyKeywords
