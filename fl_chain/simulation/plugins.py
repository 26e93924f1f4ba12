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


def load_function(setting: str, reference: str, builtins: Iterable[str]) -> Callable[..., Any]:
    module, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise InputError(
            f"{setting} cannot be {reference!r}: use {', '.join(builtins)} or module:function"
        )
    if str(Path.cwd()) not in sys.path:  # a console script's path lacks it
        sys.path.insert(0, str(Path.cwd()))
    try:
        function: Callable[..., Any] = getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"{setting} cannot be {reference!r}: {error}") from error
    return function


def find_attack(name: str) -> Attack | None:
    if name == "none":
        return None
    return ATTACKS.get(name) or load_function("attack.name", name, ["none", *ATTACKS])


def find_defence(name: str) -> Defence:
    return DEFENCES.get(name) or Defence(name, load_function("rule", name, DEFENCES))
