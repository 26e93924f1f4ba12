"""Loads the users' own functions that settings name as `module:function`."""

import inspect
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

from fl_chain.errors import InputError


def is_reference(text: str) -> bool:
    """Whether this names a function: `package.module:function`, or `folder/file.py:function`."""
    module, _, name = text.rpartition(":")
    parts = [name] if module.endswith(".py") else [*module.split("."), name]
    return all(part.isidentifier() for part in parts)


def load_function(
    setting: str,
    reference: str | Callable[..., Any],
    builtins: Iterable[str],
    root: Path | None = None,
) -> Callable[..., Any]:
    """The function that a setting names or holds. Errors name the `setting` and its `builtins`.
    Its module is sought in the folder `root`, or else in the working directory."""
    if callable(reference):
        return reference
    if not is_reference(reference):
        known = ", ".join(builtins)
        raise InputError(
            f"{setting} cannot be {reference!r}: use {known and f'{known} or '}module:function"
        )
    module, _, name = reference.rpartition(":")
    folder = root or Path.cwd()  # a console script's path lacks it
    if module.endswith(".py"):
        folder, module = (folder / module).parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        loaded = import_module(module)
        function: Callable[..., Any] = getattr(loaded, name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"{setting} cannot be {reference!r}: {error}") from error
    if root and _is_shadowed(root, module, loaded.__file__):
        raise InputError(
            f"{setting} cannot be {reference!r}: {loaded.__file__} is loaded under that name, so "
            "rename one of the two"
        )
    return function


def _is_shadowed(folder: Path, module: str, loaded: str | None) -> bool:
    """Whether `folder` has this module, but Python has loaded another file under its name."""
    own = folder.joinpath(*module.split(".")).with_suffix(".py")
    return own.is_file() and not (loaded and own.resolve() == Path(loaded).resolve())


def takes(function: Callable[..., Any], *arguments: object, **keywords: object) -> bool:
    """Whether a function's signature allows this call."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # a function written in C may have no signature
        pass
    return True


def name_of(function: str | Callable[..., Any]) -> str:
    """How a setting's value is shown and stored: a function becomes `module:function`."""
    if isinstance(function, str):
        return function
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"
