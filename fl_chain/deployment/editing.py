"""Edits the federation's file in place, and keeps its comments and its order."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from fl_chain.config import loading
from fl_chain.config.validation import validated
from fl_chain.deployment.federation_file import FederationFile, lowered
from fl_chain.deployment.members import ROLES, Card, as_account
from fl_chain.errors import InputError
from fl_chain.files import write_durably
from fl_chain.protocol.parameters import Address

Document = Any  # tomlkit's


def enrol(cards: Sequence[Path]) -> Callable[[Document], None]:
    """An edit for `amend` that adds the members on these cards."""

    def edit(document: Document) -> None:
        for role, entry in (entry for card in cards for entry in _entries(card)):
            document.setdefault(_spelled(document, role), tomlkit.aot()).append(entry)

    return edit


def remove(names: Sequence[str]) -> Callable[[Document], None]:
    """An edit for `amend` that removes members, given by name or account."""

    def edit(document: Document) -> None:
        for name in names:
            _, listed, place = _find(document, name)
            del listed[place]

    return edit


def rotate(name: str, card: Path) -> Callable[[Document], Mapping[Address, Address]]:
    """An edit for `amend` that gives a member the keys on a card. A client keeps its id and
    size."""

    def edit(document: Document) -> Mapping[Address, Address]:
        role, listed, place = _find(document, name)
        entries = _entries(card)
        if [kind for kind, _ in entries] != [role]:
            raise InputError(f"{card} must hold the card of one {role}")
        old, new = lowered(listed[place].unwrap()), entries[0][1]
        listed[place] = new | {key: old[key] for key in ("name", "size") if key in old}
        new_account, old_account = (Address(as_account(e["account"])) for e in (new, old))
        return {new_account: old_account} if role == "client" else {}

    return edit


def replace_columns(document: Document, schema: Mapping[str, Any]) -> None:
    """Puts the schema that the sites agreed on in place of the list of columns."""
    del document[_spelled(document, "columns")]
    document["schema"] = schema


def read_document(path: Path) -> Document:
    return tomlkit.parse(path.read_text("utf-8-sig"))


def parse_document(path: Path, document: Document) -> FederationFile:
    """Parses a document, after copying into it any schema file that it names, so that parties need
    no second file."""
    if named := FederationFile.of(path, document.unwrap()).settings().data.schema_file:
        from fl_chain.learning.data.schema import Schema

        data = document[_spelled(document, "data")]
        del data[_spelled(data, "schema")]
        document["schema"] = Schema.load(named).model_dump(mode="json", exclude_none=True)
    return FederationFile.of(path, document.unwrap())


def _entries(card: Path) -> list[tuple[str, dict[str, Any]]]:
    table = lowered(loading.read_toml(card))
    validated(Card, table, f" in {card}")
    if not any(table.values()):
        raise InputError(f"{card} holds no card: `fl-chain keygen` prints one")
    return [(role, entry) for role, entries in table.items() for entry in entries]


def _find(document: Document, name: str) -> tuple[str, Any, int]:
    for role in ROLES:
        listed = document.get(_spelled(document, role), tomlkit.aot())
        for place, entry in enumerate(lowered(listed.unwrap())):
            if name.casefold() in (entry["name"].casefold(), entry["account"].casefold()):
                return role, listed, place
    raise InputError(f"the federation's file lists no member {name!r}")


def assign(document: Document, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        *sections, name = key.split(".")
        table = document
        for section in sections:
            table = table.setdefault(_spelled(table, section), {})
        table[_spelled(table, name)] = value


def assign_all(document: Document, assignments: Sequence[str]) -> None:
    """Applies `key=value` pairs, as the command line gives them."""
    for text in assignments:
        assign(document, {key: _typed(value) for key, value in loading.assignment(text).items()})


def save_document(path: Path, document: Document) -> None:
    write_durably(path, tomlkit.dumps(document).encode())


def _spelled(table: Mapping[str, Any], key: str) -> str:
    """A key as the file spells it, which may be in another letter case or with hyphens."""
    return next((typed for typed in table if loading.canonical_key(typed) == key), key)


def _typed(value: Any) -> Any:
    try:
        return tomlkit.value(value).unwrap() if isinstance(value, str) else value
    except ValueError:
        return value
