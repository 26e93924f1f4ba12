"""A deployment's settings: which of them all parties agree on, and which each sets for itself."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator

from fl_chain.chain.finality import Confirmations
from fl_chain.config.loading import flatten
from fl_chain.config.settings import Settings
from fl_chain.config.validation import builtin
from fl_chain.errors import InputError
from fl_chain.protocol.parameters import Distances
from fl_chain.protocol.server_step import PLAIN

# The beginnings of keys. The counts of members and the rule are on the chain in their own right.
_AGREED = ("model", "seed", "task", "confirmations", "train.", "stop.", "flower.config.")
_LOCAL = (
    "train.device",
    "data.",
    "flower.client",
    "flower.node.",
    "leakage.",
    "privacy.",
    "tallies",
    "watermark.",
)


def _confirmations(value: object) -> object:
    if (text := str(value).strip().lower()) in ("finalized", "finalised"):
        return "finalized"
    if not re.fullmatch(r"\+?[0-9]+(\.0+)?", text):
        raise ValueError('it should be a number of blocks, or "finalized"')
    return value


class DeploymentSettings(Settings):
    """The settings in a federation's file, with a party's own laid over them."""

    # Unset, it is 0 in the chain's JSON, but each party works it out: see `Party.finality`.
    confirmations: Annotated[Confirmations, BeforeValidator(_confirmations)] = 0  # type: ignore[assignment]

    distances: Annotated[Distances, builtin(*get_args(Distances))] = "sealed"

    def agreed(self) -> dict[str, Any]:
        """The training settings that the chain holds, so that all parties can check theirs."""
        # `rounds` binds no party, so a schedule that spans them states its horizon.
        flat = (self.flat() | {"train.horizon": self.horizon}).items()
        agreed = {k: value for k, value in flat if k.startswith(_AGREED) and k not in _LOCAL}
        agreed["validation"] = self.validation or None
        # A plain step goes unsaid, as it did in version 1.
        step = asdict(self.server.step).items() - asdict(PLAIN).items()
        return agreed | {f"server.{name}": value for name, value in step}


def check_local(layers: Sequence[Mapping[str, Any]]) -> None:
    """Refuses a party's own setting that is not its to choose."""
    for key, _ in (item for layer in layers for item in flatten(layer)):
        if not key.startswith(_LOCAL) or key == "data.schema":
            raise InputError(f"{key} is for all parties to agree on, so only the owner sets it")


def without_idle_keys(written: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the settings of simulations that a federation's file of format 1 may hold, where
    they ask for nothing: `ray`, `private = true`, no attack and no mark owners."""
    text = {key: str(value).strip().lower() for key, value in written.items()}
    idle = {"ray"}
    if text.get("private") in ("true", "1", "yes", "on", "t", "y"):
        idle.add("private")
    if text.get("watermark.owners") == "0":
        idle.add("watermark.owners")
    if text.get("attack.name", "none") == "none":
        idle |= {"attack.name", "attack.fraction", "attack.samples"}
    return {key: value for key, value in written.items() if key not in idle}
