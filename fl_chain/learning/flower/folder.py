"""Reads a Flower app's folder: the `[tool.flwr.app]` of its pyproject.toml."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fl_chain.config.functions import load_function
from fl_chain.config.loading import FLOWER_CONFIG, flatten, read_toml
from fl_chain.errors import InputError
from fl_chain.learning.flower.site import Config

_FILE = "pyproject.toml"


def is_a(value: object, flower_class: str) -> bool:
    """Whether `value` is of a class of flwr's, which this need not import."""
    return any(kind.__name__ == flower_class for kind in type(value).__mro__)


@dataclass(frozen=True)
class AppFolder:
    """An app's file, the references to its components, and its run configuration."""

    file: Path
    components: Config
    config: Config

    @classmethod
    def read(cls, path: Path, overrides: Config) -> Self:
        """Reads the folder or the pyproject.toml at `path`. `overrides` are `flower.config`."""
        file = path / _FILE if path.is_dir() else path
        if file.name != _FILE or not file.is_file():
            raise InputError(
                f"flower.client cannot be {str(path)!r}: use a Flower app's folder, which has a "
                f"{_FILE}, or module:name"
            )
        app = read_toml(file).get("tool", {}).get("flwr", {}).get("app", {})
        if "clientapp" not in (components := app.get("components", {})):
            raise InputError(f"{file} has no clientapp under [tool.flwr.app.components]")
        pairs = flatten(app.get("config", {}), FLOWER_CONFIG)
        config = {key.removeprefix(FLOWER_CONFIG): value for key, value in pairs}
        for key in sorted(overrides.keys() - config.keys()):
            raise InputError(
                f"{FLOWER_CONFIG}{key} is not in the run configuration of {file}, which has "
                f"{', '.join(config) or 'no keys'}"
            )
        return cls(file, components, {**config, **overrides})

    def load(self, flower_class: str) -> Any | None:
        """Imports the `ClientApp` or the `ServerApp`. None if the app has none."""
        key = flower_class.lower()
        if key not in self.components:
            return None
        setting = f"{key} in {self.file}"
        app = load_function(setting, str(self.components[key]), (), self.file.parent.resolve())
        if not is_a(app, flower_class):
            raise InputError(f"{setting} must be a {flower_class}, not {type(app).__name__}")
        return app
