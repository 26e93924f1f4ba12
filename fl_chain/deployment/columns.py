"""The `[columns]` of a federation's file: a schema without the numbers that the sites agree on."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fl_chain.errors import InputError
from fl_chain.sharing.prg import digest
from fl_chain.tallies.scales import MAX_CLASSES, MAX_COLUMNS, Agreed, Scale
from fl_chain.tallies.topics import Survey


class Columns(BaseModel):
    """A table's `label`, its numeric columns, and each categorical one with its values. Without
    `classes` the label is a number."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    label: str = Field(min_length=1)
    classes: Annotated[list[str], Field(min_length=2, max_length=MAX_CLASSES)] | None = None
    numbers: list[str] = Field(default=[], max_length=MAX_COLUMNS - 1)
    categories: dict[str, Annotated[list[str], Field(min_length=1)]] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.numbers and not self.categories:
            raise ValueError("it needs numbers or categories to learn from")
        return self

    @classmethod
    def of(cls, schema: Mapping[str, Any]) -> Self:
        """The columns of a table's schema."""
        features = schema["features"]
        return cls(
            label=schema["label"],
            classes=schema["classes"],
            numbers=[feature["name"] for feature in features if "values" not in feature],
            categories={f["name"]: f["values"] for f in features if "values" in f},
        )

    @property
    def survey(self) -> Survey:
        subject = digest("columns", self.model_dump_json().encode())
        return Survey(subject, len(self.numbers) + (not self.classes), len(self.classes or ()))

    def schema_table(self, agreed: Agreed | None = None) -> dict[str, Any]:
        """The schema with the `agreed` scales, or else with none. It leaves out a column that too
        few sites have values in."""
        scales = agreed.columns if agreed else [Scale(0, 1, False)] * self.survey.columns
        features: list[dict[str, Any]] = [
            {"name": name, **_scaling(found), "gaps": found.gaps}
            for name, found in zip(self.numbers, scales, strict=False)
            if found
        ]
        features += [{"name": name, "values": values} for name, values in self.categories.items()]
        table: dict[str, Any] = {"label": self.label}
        if self.classes:
            counts = agreed and agreed.class_counts
            table |= {"classes": self.classes} | ({"class_counts": counts} if counts else {})
        elif target := scales[-1]:
            table["target"] = _scaling(target)
        else:
            raise InputError(f"too few sites have values in the column {self.label!r}")
        return table | {"features": features}


def _scaling(found: Scale) -> dict[str, float]:
    """Four digits of the scale are all that standardising needs, and say the least."""
    scale = float(f"{found.scale:.4g}")
    return {"mean": round(found.mean, 3 - int(f"{scale:e}".partition("e")[2])), "scale": scale}
