"""The settings that say how a table's file is written."""

from dataclasses import dataclass, fields
from typing import Self

from fl_chain.config.settings import DataSettings


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What a file cannot say of itself. Each field is the setting `data.*` of the same name."""

    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        return cls(**{field.name: getattr(data, field.name) for field in fields(cls)})
