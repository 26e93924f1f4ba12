"""A simulation's settings: the shared ones, and those that need all parties on one machine."""

from typing import Annotated, Self

from pydantic import Field

from fl_chain.config.settings import Settings, WatermarkSettings
from fl_chain.config.validation import Count, Function, Number, Section, builtin
from fl_chain.errors import InputError
from fl_chain.lab.catalogue import ATTACKS, DEFENCES
from fl_chain.protocol.rules import DEFAULT_RULE


class AttackSettings(Section):
    name: Annotated[Function, builtin("none", *ATTACKS)] = "none"
    fraction: Number = Field(default=0.3, ge=0, le=1)
    samples: Number | None = Field(default=None, ge=0, le=1)


class SimulatedWatermarkSettings(WatermarkSettings):
    owners: Count = Field(default=0, ge=0)


class SimulationSettings(Settings):
    """Adds attackers, plaintext rules, simulated mark owners and Ray."""

    rule: Annotated[Function, builtin(*DEFENCES)] = DEFAULT_RULE
    private: bool = True
    ray: str | None = None
    attack: AttackSettings = AttackSettings()
    watermark: SimulatedWatermarkSettings = SimulatedWatermarkSettings()

    def continuing(self, momentum: float = 0) -> Self:
        """These settings for a stored run, which keeps its `momentum` unless they set one."""
        return self.model_copy(update={"server": self.server.continuing(momentum)})

    def _check_together(self) -> None:
        given = self.attack.model_fields_set
        if given and "name" not in given and self.attack.fraction:
            raise InputError(f"attack.{min(given)} does nothing without attack.name: set that too")
        super()._check_together()
