"""The public file that tells a party all that it needs to take part in a federation."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from eth_utils.address import to_checksum_address

from fl_chain.chain.finality import Confirmations
from fl_chain.chain.roster import Enrolment
from fl_chain.config import loading
from fl_chain.config.validation import validated
from fl_chain.deployment.members import ROLES, Plan
from fl_chain.deployment.settings import DeploymentSettings, check_local, without_idle_keys
from fl_chain.errors import InputError
from fl_chain.network.http_client import Endpoint
from fl_chain.protocol.parameters import Address, Deadlines, EdgeKeys, Thresholds
from fl_chain.protocol.server_step import ServerStep
from fl_chain.tallies.topics import Topics

_OWN_TABLES = (
    "format",
    "chain",
    "deadlines",
    "schema",
    "columns",
    "viewing",
    "first_model",
    "trusted_model",
    *ROLES,
)


def lowered(table: Any) -> Any:
    """Puts every key of a nested table in lower case, with `_` for `-`. The keys of `categories`
    name a user's columns, and stay."""
    if isinstance(table, list):
        return list(map(lowered, table))
    if isinstance(table, Mapping):
        pairs = ((loading.canonical_key(key), value) for key, value in table.items())
        return {key: value if key == "categories" else lowered(value) for key, value in pairs}
    return table


@dataclass(frozen=True)
class FederationFile:
    """The federation's file, parsed and checked. `plan` has its chain, deadlines, schema and
    members, and `written` the other settings as they stand in the file."""

    path: Path
    plan: Plan
    written: Mapping[str, Any]

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.of(path, loading.read_toml(path))

    @classmethod
    def of(cls, path: Path, table: Mapping[str, Any]) -> Self:
        own = {
            key: value for key, value in table.items() if loading.canonical_key(key) in _OWN_TABLES
        }
        plan = validated(Plan, lowered(own), f" in {path}")
        file = cls(path, plan, {key: value for key, value in table.items() if key not in own})
        for what, values in (
            (
                "name",
                [m.name.casefold() for m in plan.members],
            ),
            ("edge", [to_checksum_address(edge.account) for edge in plan.edge]),
            # A client that could view sealed rounds could question the others.
            ("account", [to_checksum_address(m.account) for m in plan.members[len(plan.edge) :]]),
        ):
            for value, count in Counter(values).items():
                if count > 1:
                    raise InputError(f"{path} lists the {what} {value} twice")
        file.settings()  # checks them
        return file

    def settings(self, local: Sequence[Mapping[str, Any]] = ()) -> DeploymentSettings:
        """The file's settings under a party's own `local` ones. Files that they name are looked
        for beside this one."""
        check_local(local)
        # The file is the owner's, so it cannot lift a budget that the site has set for itself.
        own = {key for layer in local for key, _ in loading.flatten(layer)}
        if "tallies" not in own and own & {"privacy.epsilon", "leakage.kappa"}:
            local = [{"tallies": None}, *local]
        return self._parsed(loading.resolved(self.path, self.written), *local)

    @property
    def thresholds(self) -> Thresholds:
        return self.settings().thresholds

    @cached_property
    def confirmations(self) -> Confirmations | None:
        """What the file sets; None if it leaves each party to work that out from the chain."""
        settings = self.settings()
        return settings.confirmations if "confirmations" in settings.model_fields_set else None

    @cached_property
    def server_step(self) -> ServerStep:
        return self.settings().server.step

    @cached_property
    def topics(self) -> Topics:
        """The kinds of question that this file lets tallies ask."""
        columns = self.plan.columns
        return replace(self.settings().topics, survey=columns.survey if columns else None)

    @property
    def deadlines(self) -> Deadlines:
        return Deadlines(**dict(self.plan.deadlines))

    @property
    def edges(self) -> list[EdgeKeys]:
        return [EdgeKeys(edge.account, edge.sealing_key) for edge in self.plan.edge]

    @property
    def endpoints(self) -> dict[Address, Endpoint]:
        return {edge.account: Endpoint(edge.url, edge.certificate) for edge in self.plan.edge}

    @cached_property
    def names(self) -> dict[Address, str]:
        return {member.account: member.name for member in self.plan.members}

    @cached_property
    def auditors(self) -> list[Address]:
        return sorted(auditor.account for auditor in self.plan.auditor)

    @property
    def enrolment(self) -> list[Enrolment]:
        return [Enrolment(client.account, client.size) for client in self.plan.client]

    @property
    def states_distances(self) -> bool:
        return "distances" in self.settings().model_fields_set

    def name_of(self, account: Address) -> str:
        return self.names.get(account) or to_checksum_address(account)

    def agreed(self) -> bytes:
        """The settings that the chain holds for the parties, as JSON."""
        agreed = self._parsed(dict(loading.flatten(self.written))).agreed()
        schema = self.plan.declared_schema and json.dumps(self.plan.declared_schema, sort_keys=True)
        agreed["schema"] = schema and hashlib.sha256(str(schema).encode()).hexdigest()
        agreed["columns"] = self.plan.columns and self.plan.columns.survey.subject.hex()
        agreed["auditors"] = list(map(to_checksum_address, self.auditors)) or None
        present = {key: value for key, value in agreed.items() if value is not None}
        return json.dumps(present, sort_keys=True, separators=(",", ":")).encode()

    def _parsed(self, written: Mapping[str, Any], *local: Mapping[str, Any]) -> DeploymentSettings:
        listed = {"clients": len(self.plan.client), "edges": len(self.plan.edge)}
        settings = DeploymentSettings.of(listed, without_idle_keys(written), *local)
        if (settings.clients, settings.edges) != tuple(listed.values()):
            raise InputError(
                f"{self.path} sets clients={settings.clients} and edges={settings.edges}, but "
                f"lists {len(self.plan.client)} and {len(self.plan.edge)}"
            )
        if self.plan.chain.contract:  # `deploy` writes these out, which version 1 did not
            kept = {"server": settings.server.continuing()}
            # A site may add a budget to its own copy, and so decline what the others do.
            return settings.model_copy(update=kept).with_validation(False, of_site=True)
        has_schema = self.plan.declared_schema or self.plan.columns or settings.data.schema_file
        return settings.with_validation(bool(has_schema), of_site=bool(local))
