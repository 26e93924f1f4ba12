"""A simulation's settings, and their checks."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    model_validator,
)

from fl_chain.errors import InputError
from fl_chain.lab.catalogue import ATTACKS, DEFENCES
from fl_chain.learning.recipe import LOSSES, OPTIMISERS, REGRESSION_LOSSES, TASKS, Recipe
from fl_chain.protocol.parameters import Thresholds, invited_of
from fl_chain.protocol.rules import DEFAULT_RULE
from fl_chain.simulation.keys import FREE_KEYS, flatten, layers, nearest_key

Parsed = TypeVar("Parsed", bound=BaseModel)


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _builtin(*names: str) -> BeforeValidator:
    """Takes these names in any letter case, and leaves paths and Python names as they are."""
    return BeforeValidator(
        lambda v: n if (n := re.sub("[ _]", "-", str(v).strip().lower())) in names else v
    )


def _split(value: object) -> str:
    text = "".join(str(value).lower().split())
    kind, _, alpha = text.partition(":")
    try:
        if text == "iid" or 0 < float(alpha) <= {"dirichlet": 1e9, "fang": 1}.get(kind, 0):
            return text
    except ValueError:
        pass
    raise ValueError(
        "it should be iid, dirichlet:ALPHA with a positive alpha, or fang:BIAS up to 1"
    )


Count = Annotated[int, BeforeValidator(_not_a_truth_value)]
Number = Annotated[float, BeforeValidator(_not_a_truth_value), Field(allow_inf_nan=False)]


def _names(value: object) -> tuple[str, ...]:
    """A list, or text with commas, as `--set` gives it."""
    if isinstance(value, list | tuple):
        return tuple(map(str, value))
    if isinstance(value, Path) or os.path.exists(text := str(value)):  # noqa: PTH110
        return (str(value),)
    parts = text[1:-1] if text[:1] + text[-1:] == "[]" else text
    return tuple(name for part in parts.split(",") if (name := part.strip().strip("\"'")))


def _sources(value: object) -> tuple[str, ...]:
    return tuple("mnist" if name.lower() == "mnist" else name for name in _names(value))


def _decimal_mark(value: object) -> object:
    return {"point": ".", "dot": ".", "comma": ","}.get(str(value).lower(), value)


def _device(value: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name := str(value).strip().lower()):
        raise ValueError("it should be auto, cpu, cuda or cuda:N")
    return name


def _by_name(value: object) -> object:
    """A caller's own function, as a run folder records it."""
    if not callable(value):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def _numbers_or_file(value: Any) -> object:
    if value is None or str(value).endswith(".npy"):
        return value and str(value)
    return tuple(map(float, _names(value.tolist() if hasattr(value, "tolist") else value)))


_lower = BeforeValidator(
    lambda v: re.sub("[ _]", "-", str(v).strip().lower()).replace("ized", "ised")
)
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Function = Annotated[str | Callable[..., Any], PlainSerializer(_by_name)]


def validated(kind: type[Parsed], values: Mapping[str, Any], where: str = "") -> Parsed:
    try:
        return kind.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    # Places in a list count from 1; the rest of a path names pydantic's own branches.
    steps = [
        s + 1 if isinstance(s, int) else s for s in error["loc"] if re.fullmatch(r"\w+", str(s))
    ]
    key = ".".join(map(str, steps)).removesuffix(".str").removesuffix(".bool") or "the whole"
    if error["type"] in ("missing", "extra_forbidden"):
        raise InputError(
            f"{key} is {'missing' if error['type'] == 'missing' else 'unknown'}{where}"
        )
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        raise InputError(f"{key}{where}: {cause}")
    raise InputError(f"{key}{where} cannot be {error['input']!r:.200}: {cause}")


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)


class TrainSettings(_Section):
    optimiser: Annotated[Function, _builtin(*OPTIMISERS)] = "sgd"
    rate: Number = Field(default_factory=lambda s: OPTIMISERS.get(s.get("optimiser"), 0.001), gt=0)
    momentum: Number = Field(default=0, ge=0, lt=1)
    weight_decay: Number = Field(default=0, ge=0)
    batch: Count = Field(default=Recipe.batch, ge=1)
    epochs: Count = Field(default=1, ge=1)
    steps: Count | None = Field(default=None, ge=1)
    loss: Annotated[Function, _builtin(*LOSSES)] = "auto"
    function: Function | None = None
    device: Annotated[str, BeforeValidator(_device)] = "auto"


class DataSettings(_Section):
    source: Annotated[tuple[str, ...], BeforeValidator(_sources), Field(min_length=1)] = ("mnist",)
    split: Annotated[str, BeforeValidator(_split)] = "iid"
    label: str | None = Field(default=None, coerce_numbers_to_str=True)
    test: Names = ()
    holdout: Number = Field(default=0.2, ge=0, lt=1)
    ignore: Names = ()
    categorical: Names = ()
    decimal: Annotated[Literal[".", ","] | None, BeforeValidator(_decimal_mark)] = None
    image_size: Count | None = Field(default=None, ge=1, le=4096)
    schema_file: Annotated[str | None, BeforeValidator(lambda v: v and str(v))] = Field(
        default=None, alias="schema"
    )


class FlowerSettings(_Section):
    client: Function | None = None
    config: dict[str, bool | int | float | str] = {}

    def __hash__(self) -> int:
        return hash((self.client, frozenset(self.config.items())))


class WatermarkSettings(_Section):
    owners: Count = Field(default=0, ge=0)
    method: Annotated[Literal["least-norm", "step-by-step", "mixed"], _lower] = "least-norm"
    strength: Number = Field(default=1.5, gt=0)
    triggers: Count | None = Field(default=None, ge=1, le=1000)


class LeakageSettings(_Section):
    kappa: Number | None = Field(default=None, gt=0)
    channel: Annotated[Literal["natural", "white", "personalised", "parameters"], _lower] = (
        "natural"
    )
    weights: Annotated[tuple[float, ...] | str | None, BeforeValidator(_numbers_or_file)] = None
    fresh: bool = False
    budget: Number | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kappa is None and self.model_dump(exclude_defaults=True):
            raise ValueError("it does nothing without leakage.kappa")
        if (self.channel == "personalised") != (self.weights is not None):
            raise ValueError("leakage.weights and leakage.channel=personalised go together")
        if (self.fresh or self.channel == "parameters") and self.budget is None:
            raise ValueError("fresh noise adds up, so it needs leakage.budget, the most in all")
        return self


class AttackSettings(_Section):
    name: Annotated[str, _builtin("none", *ATTACKS)] = "none"
    fraction: Number = Field(default=0.3, ge=0, le=1)
    samples: Number | None = Field(default=None, ge=0, le=1)


class Settings(_Section):
    clients: Count = 20
    invited: Count | None = None
    edges: Count = 5
    colluding_edges: Count = 1
    faulty_edges: Count | None = None
    hostile_clients: Count | None = None
    confirmations: Count = Field(default=0, ge=0)
    rule: Annotated[str, _builtin(*DEFENCES)] = DEFAULT_RULE
    private: bool = True
    ray: str | None = None
    rounds: Count = Field(default=20, ge=1)
    seed: Count = Field(default=0, ge=0)
    model: Annotated[str, _builtin("logistic", "mlp", "cnn")] = "mlp"
    task: Annotated[Literal["auto", "classification", "regression"], _builtin(*TASKS)] = "auto"
    train: TrainSettings = TrainSettings()
    data: DataSettings = DataSettings()
    flower: FlowerSettings = FlowerSettings()
    attack: AttackSettings = AttackSettings()
    watermark: WatermarkSettings = WatermarkSettings()
    leakage: LeakageSettings = LeakageSettings()

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> Self:
        """Later layers win. A key is nested, as in TOML, or dotted."""
        known = cls().flat()
        nested: dict[str, Any] = {}
        for key, value in (item for layer in layers for item in flatten(layer)):
            if key.startswith(FREE_KEYS):
                config = nested.setdefault("flower", {}).setdefault("config", {})
                config[key.removeprefix(FREE_KEYS)] = value
                continue
            if key not in known:
                raise InputError(
                    f"unknown setting {key!r}: did you mean {nearest_key(key, known)}?"
                )
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        settings = validated(cls, nested)
        attack = settings.attack
        if attack.model_fields_set and "name" not in attack.model_fields_set and attack.fraction:
            key = min(attack.model_fields_set)
            raise InputError(f"attack.{key} does nothing without attack.name: set that too")
        if settings.train.momentum and settings.train.optimiser in ("adam", "adamw"):
            raise InputError(
                f"train.momentum is for sgd and rmsprop, not {settings.train.optimiser}"
            )
        if settings.task not in ("auto", settings.known_task):
            raise InputError(f"train.loss={settings.train.loss} is not for a {settings.task}")
        _ = settings.thresholds  # checks the counts, before any data is loaded
        return settings

    @classmethod
    def load(cls, path: Path | None, assignments: Sequence[str]) -> Self:
        return cls.of(*layers(path, assignments))

    def flat(self) -> dict[str, Any]:
        """By dotted keys, as JSON holds them."""
        return dict(flatten(self.model_dump(mode="json")))

    def with_clients(self, count: int) -> Self:
        """For data that comes as one part for each client."""
        if "clients" in self.model_fields_set and self.clients != count:
            raise InputError(f"clients is {self.clients}, but the data is that of {count} clients")
        settings = self.model_copy(update={"clients": count})
        _ = settings.thresholds
        return settings

    @property
    def known_task(self) -> str:
        """A built-in loss tells the task."""
        if self.train.loss not in LOSSES[1:]:
            return self.task
        return "regression" if self.train.loss in REGRESSION_LOSSES else "classification"

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds.of(
            invited_of(self.clients, self.invited),
            self.edges,
            self.colluding_edges,
            self.faulty_edges,
            self.hostile_clients,
        )
