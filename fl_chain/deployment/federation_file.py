"""The public file that tells a party all that it needs, and how that differs from the chain."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from eth_utils.address import to_checksum_address

from fl_chain.chain.finality import Confirmations
from fl_chain.chain.roster import Membership
from fl_chain.config import loading
from fl_chain.config.validation import validated
from fl_chain.deployment.members import Plan
from fl_chain.deployment.settings import DeploymentSettings, check_local, without_idle_keys
from fl_chain.errors import InputError
from fl_chain.network.http_client import Endpoint
from fl_chain.protocol.parameters import Address, Deadlines, EdgeKeys, Seating, Thresholds

_OWN_TABLES = ("format", "chain", "deadlines", "schema", "edge", "client")


@dataclass(frozen=True)
class Difference:
    """One way in which the file differs from the chain. `key` names the setting or the table."""

    key: str
    text: str

    @classmethod
    def of(cls, key: str, in_file: object, on_chain: object) -> Self:
        return cls(key, f"{key:.80} is {in_file!r} in the file but {on_chain!r:.80} on the chain")


def describe(differences: Iterable[Difference]) -> str:
    return "; ".join(difference.text for difference in differences)


def lowered(table: Any) -> Any:
    """Puts every key of a nested table in lower case, with `_` for `-`."""
    if isinstance(table, list):
        return list(map(lowered, table))
    if isinstance(table, Mapping):
        return {key.lower().replace("-", "_"): lowered(value) for key, value in table.items()}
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
        own = {key: value for key, value in table.items() if key.lower() in _OWN_TABLES}
        plan = validated(Plan, lowered(own), f" in {path}")
        file = cls(path, plan, {key: value for key, value in table.items() if key not in own})
        for what, values in (
            (
                "name",
                [e.name.casefold() for e in plan.edge] + [c.name.casefold() for c in plan.client],
            ),
            ("edge", [to_checksum_address(edge.account) for edge in plan.edge]),
            ("client", [to_checksum_address(client.account) for client in plan.client]),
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
        return self._parsed(loading.resolved(self.path, self.written), *local)

    @property
    def thresholds(self) -> Thresholds:
        return self.settings().thresholds

    @cached_property
    def confirmations(self) -> Confirmations | None:
        """What the file sets; None if it leaves each party to work that out from the chain."""
        settings = self.settings()
        return settings.confirmations if "confirmations" in settings.model_fields_set else None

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
        edges = {edge.account: edge.name for edge in self.plan.edge}
        return edges | {client.account: client.name for client in self.plan.client}

    def name_of(self, account: Address) -> str:
        return self.names.get(account) or to_checksum_address(account)

    def agreed(self) -> bytes:
        """The settings that the chain holds for the parties, as JSON."""
        agreed = self._parsed(dict(loading.flatten(self.written))).agreed()
        schema = self.plan.declared_schema and json.dumps(self.plan.declared_schema, sort_keys=True)
        agreed["schema"] = schema and hashlib.sha256(str(schema).encode()).hexdigest()
        present = {key: value for key, value in agreed.items() if value is not None}
        return json.dumps(present, sort_keys=True, separators=(",", ":")).encode()

    def differences(self, membership: Membership) -> list[Difference]:
        """Compares the file with the roster. The list of clients and `rounds` are left out: they
        change often, and bind no party."""
        deadlines = [
            {f"deadlines.{name}": f"{seconds} s" for name, seconds in asdict(given).items()}
            for given in (self.deadlines, membership.deadlines)
        ]
        return [
            *self.pinned_differences(membership),
            *_differences(*deadlines),
            *self.training_differences(membership.settings),
        ]

    def pinned_differences(self, terms: Seating | Membership) -> list[Difference]:
        """Compares what a client's privacy rests on: the edges, their keys, f, t and e."""
        counts = [
            {"hostile_clients": c.hostile, "colluding_edges": c.colluding, "faulty_edges": c.faulty}
            for c in (self.thresholds, terms.thresholds)
        ]
        ours, theirs = set(self.edges), set(terms.edges)
        edges = [
            Difference("edge", f"the edge {self.name_of(edge.account)} is {where}, with its keys")
            for where, strays in (
                ("only in the file", ours - theirs),
                ("only on the chain", theirs - ours),
            )
            for edge in sorted(strays, key=lambda edge: edge.account)
        ]
        return _differences(*counts) + edges

    def training_differences(self, on_chain: bytes) -> list[Difference]:
        """Compares the file's training settings with the JSON that the roster holds."""
        try:
            return _differences(json.loads(self.agreed()), dict(json.loads(on_chain)))
        except (ValueError, TypeError):
            return [Difference("settings", "the chain holds no settings that this version reads")]

    def _parsed(self, written: Mapping[str, Any], *local: Mapping[str, Any]) -> DeploymentSettings:
        listed = {"clients": len(self.plan.client), "edges": len(self.plan.edge)}
        settings = DeploymentSettings.of(listed, without_idle_keys(written), *local)
        if (settings.clients, settings.edges) != tuple(listed.values()):
            raise InputError(
                f"{self.path} sets clients={settings.clients} and edges={settings.edges}, but "
                f"lists {len(self.plan.client)} and {len(self.plan.edge)}"
            )
        return settings


def _differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[Difference]:
    return [
        Difference.of(str(key), ours.get(key), theirs.get(key))
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
    ]
