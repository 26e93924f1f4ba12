"""Settings as dotted keys, from TOML files and `key=value` pairs."""

import difflib
import glob
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fl_chain.errors import InputError

FLOWER_CONFIG = "flower.config."
# The beginnings of keys whose names and types are the user's own.
FREE_KEYS = (FLOWER_CONFIG, "flower.node.")
_PATHS = {"model", "rule", "attack.name", "data.source", "data.test", "data.schema"}
_PATHS |= {"train.function", "train.loss", "train.optimiser", "flower.client", "leakage.weights"}
_PATHS |= {"train.schedule", "train.collate", "train.step", "train.evaluate"}
# In Python, a function given for a whole section stands for this key of it.
_FUNCTION_OF_SECTION = {"train": "train.function", "attack": "attack.name"}
_OTHER_WORDS = {"lr": "rate", "learning_rate": "rate", "batch_size": "batch", "target": "label"}


def layers(path: Path | None, assignments: Sequence[str]) -> list[Mapping[str, Any]]:
    """The settings of a file and then of each `key=value`, in the order in which they apply."""
    return [resolved(path, read_toml(path)) if path else {}, *map(assignment, assignments)]


def canonical_key(typed: str) -> str:
    """A key as the code spells it. Users may type it in any letter case, and with hyphens."""
    return typed.lower().replace("-", "_")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def resolved(path: Path, table: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens the settings of the file at `path`, and finds the files that they name beside it."""
    values: dict[str, Any] = {}
    for key, value in flatten(table):
        if key in values:
            raise InputError(f"{path} sets {key} twice: remove one")
        values[key] = _beside(path.parent, value) if key in _PATHS else value
    return values


def _beside(folder: Path, value: Any) -> Any:
    """Points a setting at the file in `folder` that it names, if there is one."""
    if isinstance(value, list):
        return [_beside(folder, item) for item in value]
    module, colon, function = str(value).rpartition(":")
    if colon and (file := folder / f"{module.removesuffix('.py')}.py").is_file():
        return f"{file}:{function}"
    if not isinstance(value, str) or value == "mnist":
        return value
    found = (folder / value).exists() or glob.glob(value, root_dir=folder)  # noqa: PTH207
    return str(folder / value) if found else value


def assignment(text: str) -> dict[str, Any]:
    """Parses one `key=value`. The value stays text, except under `FREE_KEYS`."""
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"a setting is written key=value, as in rounds=5, not {text!r}")
    ((key, _),) = flatten({key: ""})
    if key.startswith(FREE_KEYS):  # no type is declared for these, so read them as TOML does
        with suppress(tomllib.TOMLDecodeError):
            return {key: tomllib.loads(f"value = {value}")["value"]}
    return {key: value.strip().strip("\"'")}


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields nested tables' values under dotted keys, in lower case and with `_` for `-`."""
    for name, value in table.items():
        typed = prefix + str(name).strip()
        key = canonical_key(typed)
        for free in filter(key.startswith, FREE_KEYS):
            key = free + typed[len(free) :]
        if isinstance(value, Mapping):
            yield from flatten(value, f"{key}.")
        else:
            yield _FUNCTION_OF_SECTION.get(key, key) if callable(value) else key, value


def nearest_key(key: str, known: Mapping[str, Any]) -> str:
    """The known key to suggest in place of an unknown one."""
    name = key.rpartition(".")[2]
    name = _OTHER_WORDS.get(name, name)
    related = [k for k in known if k.startswith(f"{key}.") or k.rpartition(".")[2] == name]
    return (related or difflib.get_close_matches(key, known, n=1, cutoff=0))[0]
