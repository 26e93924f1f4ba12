"""Compares a party's own copy of the federation's file with what the chain holds.

The owner alone controls the roster, so a party relies on nothing there that its file does not say.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.node import to_hex
from fl_chain.chain.provenance import code_hashes, foreign_parts
from fl_chain.chain.releases import is_released
from fl_chain.chain.roster import Enrolment, Membership
from fl_chain.config.functions import name_of
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.protocol.parameters import Seating, Thresholds
from fl_chain.protocol.rules import RULES

_MOST_LISTED = 5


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


def differences(file: FederationFile, contract: FederationContract) -> list[Difference]:
    """Every way in which the file differs from the contracts and the owner's latest amendment.
    Only `rounds` may differ: it binds no party."""
    membership = contract.registry.membership()
    return [
        *charter_differences(file, contract),
        *code_differences(file, contract),
        *enrolment_differences(file, membership.thresholds, list(membership.clients.values())),
        *terms_differences(file, membership),
        *settings_differences(file, membership.settings),
    ]


def charter_differences(file: FederationFile, contract: FederationContract) -> list[Difference]:
    """Compares what only new contracts can change."""
    settings, kind, counts = file.settings(), contract.kind, contract.status().seating.thresholds
    ours, theirs = (
        dict[str, Any](colluding_edges=c.colluding, faulty_edges=c.faulty)
        for c in (file.thresholds, counts)
    )
    # A file of version 1 could not say, and its contracts are public.
    if kind.version > 1 or file.states_distances:
        ours["distances"], theirs["distances"] = settings.distances, kind.distances
    if kind.sealed:
        ours["viewing"], theirs["viewing"] = (
            f"{file.plan.viewing} s",
            f"{contract.viewing_seconds} s",
        )
    if settings.rule in RULES:
        ours["rule"], theirs["rule"] = settings.rule, contract.registry.rule().name()
    return _compare(ours, theirs)


def code_differences(file: FederationFile, contract: FederationContract) -> list[Difference]:
    """Each contract must be a release's, and have the hash in the file. Only a rule of one's own
    may be no release's, and then the file must have its hash."""
    ours, theirs = file.plan.chain.code, code_hashes(contract)
    found = [
        Difference.of(f"chain.code.{job}", to_hex(ours[job]), to_hex(theirs.get(job, b"")))
        for job in ours
        if ours[job] != theirs.get(job)
    ]
    for earlier in contract.lineage:
        for job in foreign_parts(earlier):
            text = (
                f"the {job} of {to_hex(earlier.address)} is no contract of any release of fl-chain"
            )
            found.append(Difference("chain.code", text))
    rule, deployed = name_of(file.settings().rule), contract.registry.rule()
    if rule in RULES:
        is_named_so = deployed.name() == rule  # or `charter_differences` says so
        if is_named_so and not is_released(RULES[rule].contract, contract.rule_code):
            found.append(Difference("rule", f"the rule's code is not fl-chain's {rule}"))
    elif "rule" not in ours and contract.kind.version > 1:
        found.append(Difference.of("chain.code.rule", None, to_hex(theirs["rule"])))
    return found


def enrolment_differences(
    file: FederationFile, counts: Thresholds, clients: Sequence[Enrolment]
) -> list[Difference]:
    """Compares whom a round draws from: the clients, their sizes, how many it invites, and f."""
    ours, theirs = ({c.account: c.size for c in listed} for listed in (file.enrolment, clients))
    found = [
        Difference("client", f"the client {file.name_of(account)} is {where}")
        for where, strays in _strays(set(ours), set(theirs))
        for account in sorted(strays)
    ]
    found += [
        Difference.of(f"the size of {file.name_of(account)}", ours[account], theirs[account])
        for account in sorted(ours.keys() & theirs.keys())
        if ours[account] != theirs[account]
    ]
    if len(found) > _MOST_LISTED:
        more = Difference("client", f"{len(found) - _MOST_LISTED} more clients differ")
        found = [*found[:_MOST_LISTED], more]
    numbers = (
        {"hostile_clients": c.hostile, "invited": c.clients} for c in (file.thresholds, counts)
    )
    return _compare(*numbers) + found


def terms_differences(file: FederationFile, terms: Seating | Membership) -> list[Difference]:
    """Compares the edges and the deadlines."""
    deadlines = (
        {f"deadlines.{name}": f"{seconds} s" for name, seconds in asdict(given).items()}
        for given in (file.deadlines, terms.deadlines)
    )
    edges = [
        Difference("edge", f"the edge {file.name_of(edge.account)} is {where}, with its keys")
        for where, strays in _strays(set(file.edges), set(terms.edges))
        for edge in sorted(strays, key=lambda edge: edge.account)
    ]
    return edges + _compare(*deadlines)


def settings_differences(file: FederationFile, on_chain: bytes) -> list[Difference]:
    """Compares the training settings and the auditors with the JSON that the roster holds."""
    try:
        return _compare(json.loads(file.agreed()), dict(json.loads(on_chain)))
    except (ValueError, TypeError):
        return [Difference("settings", "the chain holds no settings that this version reads")]


def _strays(ours: set[Any], theirs: set[Any]) -> list[tuple[str, set[Any]]]:
    return [("only in the file", ours - theirs), ("only on the chain", theirs - ours)]


def _compare(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[Difference]:
    return [
        Difference.of(str(key), ours.get(key), theirs.get(key))
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
    ]
