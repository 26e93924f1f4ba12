"""A simulation's settings, from TOML, `key=value` pairs or keyword arguments."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fl_chain.errors import InputError
from fl_chain.lab.catalogue import ATTACKS, DEFENCES
from fl_chain.protocol.parameters import Thresholds
from fl_chain.protocol.rules import DEFAULT_RULE


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _builtin(*names: str) -> BeforeValidator:
    """Takes these names in any letter case, and leaves paths and Python names as they are."""
    return BeforeValidator(lambda v: n if (n := str(v).strip().lower()) in names else v)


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


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class TrainSettings(_Section):
    rate: Number = Field(default=0.1, gt=0)
    batch: Count = Field(default=64, ge=1)
    epochs: Count = Field(default=1, ge=1)
    steps: Count | None = Field(default=None, ge=1)
    device: Annotated[Literal["auto", "cpu", "cuda"], _builtin("auto", "cpu", "cuda")] = "auto"


class DataSettings(_Section):
    source: Annotated[str, _builtin("mnist")] = "mnist"
    split: Annotated[str, BeforeValidator(_split)] = "iid"


class AttackSettings(_Section):
    name: Annotated[str, _builtin("none", *ATTACKS)] = "none"
    fraction: Number = Field(default=0.3, ge=0, le=1)
    samples: Number | None = Field(default=None, ge=0, le=1)


class Settings(_Section):
    clients: Count = 20
    edges: Count = 5
    colluding_edges: Count = 1
    faulty_edges: Count | None = None
    hostile_clients: Count | None = None
    confirmations: Count = Field(default=0, ge=0)
    rule: Annotated[str, _builtin(*DEFENCES)] = DEFAULT_RULE
    private: bool = True
    rounds: Count = Field(default=20, ge=1)
    seed: Count = Field(default=0, ge=0)
    model: Annotated[str, _builtin("logistic", "mlp", "cnn")] = "mlp"
    train: TrainSettings = TrainSettings()
    data: DataSettings = DataSettings()
    attack: AttackSettings = AttackSettings()

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> Self:
        """Later layers win. A key is nested, as in TOML, or dotted."""
        known = dict(_flatten(cls().model_dump()))
        nested: dict[str, Any] = {}
        for key, value in (item for layer in layers for item in _flatten(layer)):
            if key not in known:
                raise InputError(f"unknown setting {key!r}: did you mean {_nearest(key, known)}?")
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        try:
            settings = cls.model_validate(nested)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            key = ".".join(map(str, error["loc"]))
            cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            raise InputError(f"{key} cannot be {error['input']!r}: {cause}") from None
        attack = settings.attack
        if attack.model_fields_set and "name" not in attack.model_fields_set and attack.fraction:
            key = min(attack.model_fields_set)
            raise InputError(f"attack.{key} does nothing without attack.name: set that too")
        _ = settings.thresholds  # checks the counts, before any data is loaded
        return settings

    @classmethod
    def load(cls, path: Path | None, assignments: Sequence[str]) -> Self:
        return cls.of(*layers(path, assignments))

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds.of(
            self.clients, self.edges, self.colluding_edges, self.faulty_edges, self.hostile_clients
        )


def layers(path: Path | None, assignments: Sequence[str]) -> list[Mapping[str, Any]]:
    return [_read(path) if path else {}, *map(assignment, assignments)]


def _read(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    values: dict[str, Any] = {}
    for key, value in _flatten(table):
        if key in values:
            raise InputError(f"{path} sets {key} twice: remove one")
        values[key] = value
    return values


def assignment(text: str) -> dict[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"a setting is written key=value, as in rounds=5, not {text!r}")
    return dict(_flatten({key: value.strip().strip("\"'")}))


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = prefix + str(name).strip().lower().replace("-", "_")
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{key}.")
        else:
            yield key, value


def _nearest(key: str, known: Mapping[str, Any]) -> str:
    name = key.rpartition(".")[2]
    related = [k for k in known if k.startswith(f"{key}.") or k.rpartition(".")[2] == name]
    return (related or difflib.get_close_matches(key, known, n=1, cutoff=0))[0]
