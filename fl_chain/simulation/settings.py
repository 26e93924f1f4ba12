"""A simulation's settings: the shared ones, and those that need all parties on one machine."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from fl_chain.config.settings import Settings, WatermarkSettings
from fl_chain.config.validation import Count, Function, Number, Section, as_names, builtin
from fl_chain.errors import InputError
from fl_chain.lab.catalogue import ATTACKS, DEFENCES
from fl_chain.protocol.rules import DEFAULT_RULE
from fl_chain.simulation.arguments import as_sizes


def _sizes(value: Any) -> object:
    if value is None or str(value).strip().lower() == "equal":
        return value and "equal"
    names = as_names(value.tolist() if hasattr(value, "tolist") else value)
    if not all(name.isdecimal() for name in names):
        raise ValueError("it should be a whole number for each client, or equal")
    return tuple(map(int, names))


def _trackers(value: object) -> tuple[str, ...]:
    names = {name.lower() for name in as_names(value)} - {"none"}
    if not names <= {"tensorboard", "mlflow"}:
        raise ValueError("it should be tensorboard, mlflow, both with a comma between, or none")
    return tuple(sorted(names))


class AttackSettings(Section):
    name: Annotated[Function, builtin("none", *ATTACKS)] = "none"
    fraction: Number = Field(default=0.3, ge=0, le=1)
    samples: Number | None = Field(default=None, ge=0, le=1)


class SimulatedWatermarkSettings(WatermarkSettings):
    owners: Count = Field(default=0, ge=0)


class SimulationSettings(Settings):
    """Adds sizes, attackers, plaintext rules, simulated mark owners, Ray and tracking."""

    rule: Annotated[Function, builtin(*DEFENCES)] = DEFAULT_RULE
    private: bool = True
    sizes: Annotated[tuple[int, ...] | Literal["equal"] | None, BeforeValidator(_sizes)] = None
    ray: str | None = None
    track: Annotated[tuple[str, ...], BeforeValidator(_trackers)] = ()
    attack: AttackSettings = AttackSettings()
    watermark: SimulatedWatermarkSettings = SimulatedWatermarkSettings()

    def continuing(self, stored: Mapping[str, Any]) -> Self:
        """These settings for a run that has `stored` its own. Where they say nothing, it keeps the
        momentum, sizes, f, validation and method of marking that it had; version 1 had other
        defaults."""
        kept: dict[str, Any] = {"server": self.server.continuing(stored.get("server.momentum", 0))}
        if self.validation is None:
            kept["validation"] = stored.get("validation", 0)
        if "method" not in self.watermark.model_fields_set:
            method = stored.get("watermark.method", "least-norm")
            kept["watermark"] = self.watermark.model_copy(update={"method": method})
        if self.sizes is None:
            kept["sizes"] = _sizes(stored.get("sizes", "equal"))
        if self.hostile_clients is None and (self.invited or self.clients) == 5:
            kept["hostile_clients"] = (
                stored.get("hostile_clients")
                if "sizes" in stored
                else stored.get("hostile_clients") or 0
            )
        return self.model_copy(update=kept)

    def sizes_given(self, examples: Sequence[int]) -> list[int]:
        """Each client's size, where they have so many examples."""
        if self.sizes is None:
            return [max(count, 1) for count in examples]
        return as_sizes(None if self.sizes == "equal" else self.sizes, self.clients)

    def _check_together(self) -> None:
        given = self.attack.model_fields_set
        if given and "name" not in given and self.attack.fraction:
            raise InputError(f"attack.{min(given)} does nothing without attack.name: set that too")
        super()._check_together()
