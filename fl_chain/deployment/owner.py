"""The owner's work. Each change goes to the chain first, and then into the federation's file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit
from eth_utils.address import to_checksum_address

from fl_chain.chain.abi import SHIPPED
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.roster import Enrolment, Membership
from fl_chain.chain.rule import rule_contract
from fl_chain.config import loading
from fl_chain.config.functions import name_of
from fl_chain.config.validation import validated
from fl_chain.deployment.federation_file import FederationFile, lowered
from fl_chain.deployment.members import Card, as_account
from fl_chain.deployment.party import Party
from fl_chain.errors import InputError, Refusal
from fl_chain.files import publish_draft, write_draft, write_durably
from fl_chain.node.transport import PutModel
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Address, ClientId

_CHARTERED = ("colluding_edges", "faulty_edges", "rule")

Document = Any  # tomlkit's, which keeps the comments and the order of a file


def deploy(owner: Party, artifacts: Path = SHIPPED) -> str:
    """Deploys the file's federation, and returns the contract's address. That goes into the file
    too, with the chain's id and f, t and e."""
    file, document = owner.file, _document(owner.file.path)
    if file.plan.chain.contract:
        raise InputError(f"{file.path} names a contract already: remove that line to start anew")
    rule = rule_contract(name_of(file.settings().rule), artifacts)
    counts = file.thresholds
    # Written out, so that no later change of members moves them unnoticed.
    pinned = {"format": 1, "hostile_clients": counts.hostile}
    pinned |= {"colluding_edges": counts.colluding, "faulty_edges": counts.faulty}
    _assign(document, pinned)
    file = _parsed(file.path, document)
    owner.check_chain()
    owner.refuse_public_keys()
    owner.check_finality()
    write_draft(file.path, b"")  # better to find now that the file cannot be written

    membership = _membership(file, {}, 0)
    contract = FederationContract.deploy(
        owner.node, owner.identity, membership, rule=rule, artifacts=artifacts
    )
    address = to_checksum_address(contract.address)
    _assign(document, {"chain.id": owner.node.chain_id, "chain.contract": address})
    write_durably(file.path, tomlkit.dumps(document).encode())
    return address


def amend(
    owner: Party,
    edit: Callable[[Document], Mapping[Address, Address] | None],
    assignments: Sequence[str] = (),
    go_on: bool = False,
) -> None:
    """Changes the federation's file, and amends the roster to match.

    `edit` changes the document, and may return each rekeyed client's old account under its new one.
    `assignments` are further `key=value` settings. A stopped federation stays so, unless `go_on`.
    """
    roster, path = owner.contract.registry, owner.file.path
    _check_owner(owner)
    document = _document(path)
    rekeyed = edit(document) or {}
    for text in assignments:
        _assign(document, {key: _typed(value) for key, value in loading.assignment(text).items()})
    owner.file = file = _parsed(path, document)
    owner.refuse_public_keys()
    for difference in owner.differences():
        if difference.key in _CHARTERED:
            raise InputError(f"{difference.text}, and only a new deployment can change it")
    owner.check_finality()

    standings = roster.standings()
    ids = {s.account: ClientId(id_) for id_, s in enumerate(standings) if s.enrolled}
    ids |= {new: ids[old] for new, old in rekeyed.items() if old in ids}
    write_draft(path, tomlkit.dumps(document).encode())
    wanted = _membership(file, ids, len(standings))
    stays_stopped = owner.contract.status().models == 0 and not go_on
    roster.amend(owner.identity, replace(wanted, models=0) if stays_stopped else wanted)
    publish_draft(path)


def enrol(cards: Sequence[Path]) -> Callable[[Document], None]:
    """An edit for `amend` that adds the members on these cards."""

    def edit(document: Document) -> None:
        for role, entry in (entry for card in cards for entry in _entries(card)):
            document[_spelled(document, role)].append(entry)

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


def stop(owner: Party) -> None:
    """Lets no further round open. A round that is under way is played to its end."""
    roster = owner.contract.registry
    _check_owner(owner)
    roster.amend(owner.identity, replace(roster.membership(), models=0))


def publish(owner: Party, make_model: Callable[[], Model]) -> tuple[Model, dict[str, str]]:
    """Commits the first model and hands it to the edges. Returns it, with each refusal by the
    edge's name. The model is saved beside the file first, so that this can be repeated."""
    _check_owner(owner)
    status = owner.join()
    saved = owner.file.path.with_suffix(".first.safetensors")
    if not any(status.model_hash):
        model = make_model()
        write_durably(saved, model.data)
        owner.contract.publish_model(owner.identity, model)
    else:
        model = Model(saved.read_bytes()) if saved.exists() else make_model()
        if model.hash != status.model_hash:
            raise InputError(
                "another model is committed already, and only the edges' votes change it"
            )
    refusals = {}
    with owner.edge_transport(status) as link:
        for index, edge in enumerate(owner.file.plan.edge):
            try:
                link.send(index, PutModel(model.hash, model.data))
            except Refusal as refusal:
                refusals[edge.name] = str(refusal)
    return model, refusals


def _check_owner(party: Party) -> None:
    if (actual := party.contract.registry.owner()) != party.identity.address:
        raise InputError(
            f"the owner is {to_checksum_address(actual)}, but {party.key} is {party.account}"
        )


def _membership(file: FederationFile, ids: Mapping[Address, ClientId], next_id: int) -> Membership:
    """The membership that the file describes. Clients not in `ids` get ids from `next_id` on."""
    fresh = map(ClientId, count(next_id))
    clients = {
        ids[client.account] if client.account in ids else next(fresh): Enrolment(
            client.account, client.size
        )
        for client in file.plan.client
    }
    rounds = min(file.settings().rounds, 2**32 - 1)
    return Membership(file.thresholds, file.deadlines, file.edges, clients, rounds, file.agreed())


def _document(path: Path) -> Document:
    return tomlkit.parse(path.read_text("utf-8-sig"))


def _parsed(path: Path, document: Document) -> FederationFile:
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
    for role in ("edge", "client"):
        listed = document[_spelled(document, role)]
        for place, entry in enumerate(lowered(listed.unwrap())):
            if name.casefold() in (entry["name"].casefold(), entry["account"].casefold()):
                return role, listed, place
    raise InputError(f"the federation's file lists no member {name!r}")


def _assign(document: Document, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        *sections, name = key.split(".")
        table = document
        for section in sections:
            table = table.setdefault(_spelled(table, section), {})
        table[_spelled(table, name)] = value


def _spelled(table: Mapping[str, Any], key: str) -> str:
    """A key as the file spells it, which may be in another letter case or with hyphens."""
    return next((typed for typed in table if typed.lower().replace("-", "_") == key), key)


def _typed(value: Any) -> Any:
    try:
        return tomlkit.value(value).unwrap() if isinstance(value, str) else value
    except ValueError:
        return value
