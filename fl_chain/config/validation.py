"""The kinds of value that settings take, and one-line errors for values that do not fit."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError

from fl_chain.config.functions import name_of
from fl_chain.errors import InputError

Parsed = TypeVar("Parsed", bound=BaseModel)


class Section(BaseModel):
    """A table of settings, which never changes and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)


def builtin(*names: str) -> BeforeValidator:
    """Takes these names in any letter case, and leaves paths and Python names as they are."""
    return BeforeValidator(
        lambda v: n if (n := re.sub("[ _]", "-", str(v).strip().lower())) in names else v
    )


def as_names(value: object) -> tuple[str, ...]:
    """Reads a list of names, or text with commas between them, as `--set` gives it."""
    if isinstance(value, list | tuple):
        return tuple(map(str, value))
    if isinstance(value, Path) or os.path.exists(text := str(value)):  # noqa: PTH110
        return (str(value),)
    parts = text[1:-1] if text[:1] + text[-1:] == "[]" else text
    return tuple(name for part in parts.split(",") if (name := part.strip().strip("\"'")))


def none_by_name(value: object) -> object:
    return None if str(value).strip().lower() == "none" else value


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


Count = Annotated[int, BeforeValidator(_not_a_truth_value)]
Number = Annotated[float, BeforeValidator(_not_a_truth_value), Field(allow_inf_nan=False)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_names)]
# A built-in's name, `module:function`, or the function itself.
Function = Annotated[str | Callable[..., Any], PlainSerializer(name_of)]


def validated(kind: type[Parsed], values: Mapping[str, Any], where: str = "") -> Parsed:
    """Parses `values`, or raises an `InputError` naming the first bad key and `where` it is."""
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
