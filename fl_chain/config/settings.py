"""The settings that simulations and deployments share. Each of the two extends `Settings`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from fl_chain.config.functions import name_of
from fl_chain.config.loading import FREE_KEYS, flatten, layers, nearest_key
from fl_chain.config.recipe import (
    CLASSIFICATION_LOSSES,
    LOSSES,
    OPTIMISERS,
    REGRESSION_LOSSES,
    TASKS,
    Recipe,
)
from fl_chain.config.schedules import SCHEDULES
from fl_chain.config.stop import StopSettings
from fl_chain.config.validation import (
    Count,
    Function,
    Names,
    Number,
    Section,
    as_names,
    builtin,
    none_by_name,
    validated,
)
from fl_chain.errors import InputError
from fl_chain.protocol.parameters import Distances, Thresholds, invited_of
from fl_chain.protocol.rules import DEFAULT_RULE, RULES
from fl_chain.protocol.server_step import ServerStep
from fl_chain.tallies.topics import Topics

FLOWER_IS_NOT_COVERED = (
    "privacy.epsilon cannot cover a Flower client, which keeps its data to itself: give the model "
    "and the data instead, or run Opacus in its fit"
)

DEFAULT_VALIDATION = 0.15
_TOPICS = ("schema", "scores")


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


def _sources(value: object) -> tuple[object, ...]:
    if callable(value):
        return (value,)
    return tuple("mnist" if name.lower() == "mnist" else name for name in as_names(value))


def _decimal_mark(value: object) -> object:
    return {"point": ".", "dot": ".", "comma": ","}.get(str(value).lower(), value)


def _encoding(value: object) -> str | None:
    try:
        "".encode(str(value or "utf-8"))
    except (LookupError, UnicodeError):
        raise ValueError("it should be an encoding, such as windows-1252 or utf-16") from None
    return str(value) if value else None


def _device(value: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name := str(value).strip().lower()):
        raise ValueError("it should be auto, cpu, cuda or cuda:N")
    return name


def _numbers_or_file(value: Any) -> object:
    if value is None or str(value).endswith(".npy"):
        return value and str(value)
    return tuple(map(float, as_names(value.tolist() if hasattr(value, "tolist") else value)))


def _path_as_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _topics(value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    if not (names := {name.lower() for name in as_names(value)} - {"none"}) <= set(_TOPICS):
        raise ValueError("it should be schema, scores, both with a comma between, or none")
    return tuple(sorted(names))


_lower = BeforeValidator(
    lambda v: re.sub("[ _]", "-", str(v).strip().lower()).replace("ized", "ised")
)


def _class_axis(axis: int) -> int:
    if axis not in (1, -1):
        raise ValueError("it should be 1 or -1, for the second axis or the last")
    return axis


def _unset_if(idle: object) -> AfterValidator:
    return AfterValidator(lambda value: None if value == idle else value)


class TrainSettings(Section):
    """How a client trains. A federation's chain holds those that are not None, so every setting
    that version 1 lacked is None unless it asks for something."""

    optimiser: Annotated[Function, builtin(*OPTIMISERS)] = "sgd"
    rate: Number = Field(default_factory=lambda s: OPTIMISERS.get(s.get("optimiser"), 0.001), gt=0)
    momentum: Number = Field(default=0, ge=0, lt=1)
    weight_decay: Number = Field(default=0, ge=0)
    batch: Count = Field(default=Recipe.batch, ge=1)
    epochs: Count = Field(default=1, ge=1)
    steps: Count | None = Field(default=None, ge=1)
    proximal: Annotated[Annotated[Number, Field(ge=0)] | None, _unset_if(0)] = None
    schedule: Annotated[Function | None, builtin("constant", *SCHEDULES), _unset_if("constant")] = (
        None
    )
    horizon: Count | None = Field(default=None, ge=1)
    loss: Annotated[Function, builtin(*LOSSES)] = "auto"
    outputs: Annotated[
        Literal["logits", "probabilities"] | None, builtin("logits", "probabilities")
    ] = None
    class_axis: Annotated[Count, AfterValidator(_class_axis)] | None = None
    ignore_index: Count | None = None
    collate: Function | None = None
    step: Function | None = None
    evaluate: Function | None = None
    function: Function | None = None
    device: Annotated[str, BeforeValidator(_device)] = "auto"


class ServerSettings(Section):
    """How the edges turn a round's aggregate into the model's step."""

    momentum: Number = Field(default=0.5, ge=0, lt=1)
    rate: Number = Field(default=1, gt=0)
    forget_step: Count | None = Field(default=None, ge=1)

    @property
    def step(self) -> ServerStep:
        return ServerStep(float(self.momentum), float(self.rate), self.forget_step)

    def continuing(self, momentum: float = 0) -> Self:
        """These settings for work that has begun, and has this `momentum` unless they set one.
        Version 1 had none."""
        if "momentum" in self.model_fields_set:
            return self
        return self.model_copy(update={"momentum": momentum})


class DataSettings(Section):
    source: Annotated[tuple[Function, ...], BeforeValidator(_sources), Field(min_length=1)] = (
        "mnist",
    )
    split: Annotated[str, BeforeValidator(_split)] = "iid"
    label: str | None = Field(default=None, coerce_numbers_to_str=True)
    test: Names = ()
    holdout: Number = Field(default=0.2, ge=0, lt=1)
    ignore: Names = ()
    categorical: Names = ()
    decimal: Annotated[Literal[".", ","] | None, BeforeValidator(_decimal_mark)] = None
    encoding: Annotated[str | None, BeforeValidator(_encoding)] = None
    sheet: str | None = Field(default=None, coerce_numbers_to_str=True)
    columns: Names = ()
    image_size: Count | None = Field(default=None, ge=1, le=4096)
    schema_file: Annotated[str | None, BeforeValidator(lambda v: v and str(v))] = Field(
        default=None, alias="schema"
    )

    @property
    def source_names(self) -> str:
        return ", ".join(map(name_of, self.source))


class FlowerSettings(Section):
    """Names a Flower app, and adds to its contexts' `run_config` and `node_config`."""

    client: Annotated[Function | None, BeforeValidator(_path_as_text)] = None
    config: dict[str, bool | int | float | str] = Field(default_factory=dict)
    node: dict[str, bool | int | float | str] = Field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.client, frozenset(self.config.items()), frozenset(self.node.items())))


class WatermarkSettings(Section):
    method: Annotated[Literal["spread", "least-norm", "step-by-step", "mixed"], _lower] = "spread"
    strength: Number = Field(default=1.5, gt=0)
    triggers: Count | None = Field(default=None, ge=1, le=1000)

    @property
    def changes_training(self) -> bool:
        """Whether the method goes into the training steps. The others add to a finished update."""
        return self.method in ("step-by-step", "mixed")


class LeakageSettings(Section):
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


class PrivacySettings(Section):
    """A client's budget of differential privacy for the whole run, and DP-SGD's clipping norm."""

    epsilon: Annotated[Annotated[Number, Field(gt=0)] | None, BeforeValidator(none_by_name)] = None
    delta: Number = Field(default=1e-5, gt=0, lt=1)
    clip: Number = Field(default=4, gt=0)

    @property
    def declined(self) -> bool:
        """Whether `epsilon` is set to none, as opposed to left out."""
        return self.epsilon is None and "epsilon" in self.model_fields_set

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.epsilon is None and self.model_fields_set and not self.declined:
            raise ValueError("it does nothing without privacy.epsilon")
        return self


class Settings(Section):
    """Who takes part and what they train. docs/simulation.md describes each key."""

    clients: Count = 20
    invited: Count | None = None
    edges: Count = 5
    colluding_edges: Count = 1
    faulty_edges: Count | None = None
    hostile_clients: Count | None = None
    confirmations: Count = Field(default=0, ge=0)
    distances: Annotated[Distances, builtin(*get_args(Distances))] = "public"
    rule: Annotated[Function, builtin(*RULES)] = DEFAULT_RULE
    rounds: Count = Field(default=20, ge=1)
    seed: Count = Field(default=0, ge=0)
    model: Annotated[str, builtin("logistic", "mlp", "cnn")] = "mlp"
    task: Annotated[Literal["auto", "classification", "regression"], builtin(*TASKS)] = "auto"
    validation: Number | None = Field(default=None, ge=0, le=0.5)
    tallies: Annotated[tuple[str, ...] | None, BeforeValidator(_topics)] = None
    stop: StopSettings = StopSettings()
    train: TrainSettings = TrainSettings()
    server: ServerSettings = ServerSettings()
    data: DataSettings = DataSettings()
    flower: FlowerSettings = FlowerSettings()
    watermark: WatermarkSettings = WatermarkSettings()
    leakage: LeakageSettings = LeakageSettings()
    privacy: PrivacySettings = PrivacySettings()

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> Self:
        """Reads and checks settings. Later layers win. A key is nested, as in TOML, or dotted."""
        known = cls().flat()
        nested: dict[str, Any] = {}
        for key, value in (item for layer in layers for item in flatten(layer)):
            if key.startswith(FREE_KEYS):
                section, table, name = key.split(".", 2)
                nested.setdefault(section, {}).setdefault(table, {})[name] = value
                continue
            if key not in known:
                raise InputError(
                    f"unknown setting {key!r}: did you mean {nearest_key(key, known)}?"
                )
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        settings = validated(cls, nested)
        settings._check_together()
        return settings

    @classmethod
    def load(cls, path: Path | None, assignments: Sequence[str]) -> Self:
        return cls.of(*layers(path, assignments))

    def flat(self) -> dict[str, Any]:
        """The settings by their dotted keys, with values that JSON can hold."""
        return dict(flatten(self.model_dump(mode="json")))

    def with_clients(self, count: int) -> Self:
        """Sets the count of clients, for data that comes as one part for each client."""
        if "clients" in self.model_fields_set and self.clients != count:
            raise InputError(f"clients is {self.clients}, but the data is that of {count} clients")
        settings = self.model_copy(update={"clients": count})
        _ = settings.thresholds
        return settings

    def answers(self, topic: Literal["schema", "scores"]) -> bool:
        """Whether a site answers this kind of tally. Those are exact, and no budget covers them,
        so a site that has one answers only where it says so."""
        if self.tallies is not None:
            return topic in self.tallies
        return self.privacy.epsilon is None and self.leakage.kappa is None

    def with_validation(self, by_default: bool, of_site: bool = False) -> Self:
        """Settles `validation`, if that is left open; `by_default` is for data that calls for
        it. With settings `of_site`, one site may decline what the others do."""
        is_asked = self.validation or self.stop.is_set
        if is_asked and not (of_site or self.answers("scores")):
            raise InputError(
                "validation and stop.* need exact sums of the sites' scores, which no privacy or "
                "leakage budget covers: set tallies=scores to allow them"
            )
        if self.validation is not None:
            return self
        is_on = is_asked or (by_default and self.answers("scores"))
        return self.model_copy(update={"validation": DEFAULT_VALIDATION if is_on else 0})

    def without_validation(self) -> Self:
        """These settings for a study, which takes each site's data whole."""
        return self.model_copy(update={"validation": 0})

    @property
    def topics(self) -> Topics:
        """What tallies may ask about models, once `validation` is settled."""
        return Topics(None, bool(self.validation), self.stop.own_score, self.stop.patience)

    @property
    def known_task(self) -> str:
        """The task as far as the settings tell it: a built-in loss implies one."""
        if self.train.loss in REGRESSION_LOSSES:
            return "regression"
        return "classification" if self.train.loss in CLASSIFICATION_LOSSES else self.task

    @property
    def horizon(self) -> int | None:
        """The count of rounds that `train.schedule` spans; None if the rate is constant."""
        return (self.train.horizon or self.rounds) if self.train.schedule else None

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds.of(
            invited_of(self.clients, self.invited),
            self.edges,
            self.colluding_edges,
            self.faulty_edges,
            self.hostile_clients,
        )

    def _check_together(self) -> None:
        """Refuses settings that contradict one another, before any data is loaded."""
        if self.train.momentum and self.train.optimiser in ("adam", "adamw"):
            raise InputError(f"train.momentum is for sgd and rmsprop, not {self.train.optimiser}")
        if self.train.horizon and not self.train.schedule:
            raise InputError("train.horizon does nothing without train.schedule")
        if self.train.step and (self.train.function or self.train.loss != "auto"):
            other = "train.function" if self.train.function else "train.loss"
            raise InputError(f"train.step gives the loss itself, so it cannot go with {other}")
        if self.task not in ("auto", self.known_task):
            raise InputError(f"train.loss={self.train.loss} is not for a {self.task}")
        if self.stop.is_set and self.validation == 0:
            raise InputError("stop.* needs rows that are kept back, but validation is 0")
        if self.privacy.epsilon is not None:
            self._check_with_privacy()
        _ = self.thresholds  # checks the counts

    def _check_with_privacy(self) -> None:
        if self.train.function:
            raise InputError(
                "privacy.epsilon cannot cover a train.function, which reads the data in its own "
                "way: use train.loss and train.optimiser instead, or run Opacus in the function"
            )
        if self.train.step:
            raise InputError(
                "privacy.epsilon cannot cover a train.step, which may keep or mix what it sees of "
                "a batch: use train.loss, or a model that returns its loss"
            )
        if self.flower.client:
            raise InputError(FLOWER_IS_NOT_COVERED)
        if self.leakage.kappa:
            raise InputError(
                "privacy.epsilon cannot cover leakage.kappa, whose noise is shaped by all the "
                "examples at once: set only one of them"
            )
        if self.watermark.changes_training:
            raise InputError(
                f"privacy.epsilon cannot cover watermark.method={self.watermark.method}, which "
                "changes the training steps: use spread"
            )
