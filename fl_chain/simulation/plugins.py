"""Settings that name a built-in, or a user's own function as `module:function`."""

import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

from fl_chain.errors import InputError
from fl_chain.lab.catalogue import ATTACKS, DEFENCES
from fl_chain.lab.defence import Defence
from fl_chain.lab.view import Attack


def is_reference(text: str) -> bool:
    """`package.module:function`, or `folder/file.py:function`."""
    module, _, name = text.rpartition(":")
    parts = [name] if module.endswith(".py") else [*module.split("."), name]
    return all(part.isidentifier() for part in parts)


def load_function(setting: str, reference: str, builtins: Iterable[str]) -> Callable[..., Any]:
    if not is_reference(reference):
        known = ", ".join(builtins)
        raise InputError(
            f"{setting} cannot be {reference!r}: use {known and f'{known} or '}module:function"
        )
    module, _, name = reference.rpartition(":")
    folder = Path.cwd()  # a console script's path lacks it
    if module.endswith(".py"):
        folder, module = (folder / module).parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        function: Callable[..., Any] = getattr(import_module(module), name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"{setting} cannot be {reference!r}: {error}") from error
    return function


def find_attack(name: str) -> Attack | None:
    if name == "none":
        return None
    return ATTACKS.get(name) or load_function("attack.name", name, ["none", *ATTACKS])


def find_defence(name: str) -> Defence:
    return DEFENCES.get(name) or Defence(name, load_function("rule", name, DEFENCES))
