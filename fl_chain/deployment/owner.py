"""The owner's work. Each change goes to the chain first, and then into the federation's file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count, product
from pathlib import Path

import tomlkit
from eth_utils.address import to_checksum_address

from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.node import to_hex
from fl_chain.chain.private_rule import check_self_contained
from fl_chain.chain.provenance import code_hashes
from fl_chain.chain.releases import runtime_codes
from fl_chain.chain.roster import Enrolment, Membership, RosterContract
from fl_chain.chain.rule import rule_contract
from fl_chain.config.functions import name_of
from fl_chain.deployment.editing import (
    Document,
    assign,
    assign_all,
    parse_document,
    read_document,
    save_document,
)
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.deployment.members import FORMAT
from fl_chain.deployment.party import Party
from fl_chain.errors import InputError, Refusal
from fl_chain.files import FileBlob, publish_draft, write_draft, write_durably
from fl_chain.node.transport import PutBase, PutModel, Request
from fl_chain.protocol.base import WholeModel
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Address, ClientId
from fl_chain.protocol.rules import RULES
from fl_chain.protocol.server_step import PLAIN
from fl_chain.protocol.tensor_file import file_of

_CONTRACTS = ("Federation", "SealedFederation", "Roster", "Watermarks", "Tallies")
_CHARTERED = ("colluding_edges", "faulty_edges", "rule", "distances", "viewing")


def deploy(owner: Party, artifacts: Path = SHIPPED) -> str:
    """Deploys the file's federation, and returns the contract's address. That goes into the file
    too, with the chain's id, the hashes of the code, and the terms that were left to defaults."""
    if owner.file.plan.chain.contract:
        path = owner.file.path
        raise InputError(f"{path} names a contract already: remove that line to start anew")
    document = read_document(owner.file.path)
    rule = prepare_deployment(owner, document, artifacts)
    membership = membership_of(owner.file, {}, 0)
    roster = RosterContract.deploy(
        owner.node, owner.identity, membership, rule, artifacts=artifacts
    )
    contract = deploy_federation(owner, roster, artifacts)
    contract.deploy_tallies(owner.identity)
    return record_deployment(owner, document, contract)


def prepare_deployment(owner: Party, document: Document, artifacts: Path) -> str:
    """Makes `document` the owner's file, with its defaults written out so that no later change
    moves them unnoticed. Refuses what it can before anything is paid for. Gives the rule's
    contract."""
    path = owner.file.path
    settings = parse_document(path, document).settings()
    counts = settings.thresholds
    pinned = {"format": FORMAT, "distances": settings.distances, "hostile_clients": counts.hostile}
    assign(document, pinned | {"colluding_edges": counts.colluding, "faulty_edges": counts.faulty})
    assign(
        document, {"server.momentum": settings.server.momentum, "validation": settings.validation}
    )
    owner.file = parse_document(path, document)

    rule = rule_contract(name_of(settings.rule), artifacts)
    if settings.distances == "sealed":
        for code in runtime_codes(Artifact(rule, artifacts)):
            check_self_contained(code)
    own = [name for name in _CONTRACTS if (artifacts / f"{name}.json").is_file()]
    for name in (*own, *[rule] * (settings.rule in RULES)):
        if Artifact(name, artifacts).bytecode != Artifact(name).bytecode:
            raise InputError(
                f"{name} in {artifacts} is not the one that fl-chain ships, so parties would "
                "refuse it: only a rule with a name of its own may differ"
            )
    owner.check_chain()
    owner.refuse_public_keys()
    owner.check_finality()
    write_draft(path, b"")  # better to find now that the file cannot be written
    return rule


def deploy_federation(owner: Party, roster: RosterContract, artifacts: Path) -> FederationContract:
    """Deploys a sealed or a public federation on a new roster, as the owner's file says."""
    is_sealed = owner.file.settings().distances == "sealed"
    viewing = owner.file.plan.viewing if is_sealed else None
    return FederationContract.deploy_on(roster, owner.identity, artifacts, viewing)


def record_deployment(owner: Party, document: Document, contract: FederationContract) -> str:
    """Writes new contracts into the federation's file, and returns the federation's address."""
    address = to_checksum_address(contract.address)
    code = {job: to_hex(hash_) for job, hash_ in code_hashes(contract).items()}
    assign(
        document, {"chain.id": owner.node.chain_id, "chain.contract": address, "chain.code": code}
    )
    save_document(owner.file.path, document)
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
    check_owner(owner)
    document = read_document(path)
    rekeyed = edit(document) or {}
    assign_all(document, assignments)
    owner.file = file = parse_document(path, document)
    owner.refuse_public_keys()
    for difference in owner.differences():
        if difference.key in _CHARTERED:
            raise InputError(f"{difference.text}, and only `fl-chain owner upgrade` can change it")
    # Its rounds do not record their settings, so edges could take different steps in one.
    if owner.contract.kind.version == 1 and file.server_step != PLAIN:
        raise InputError(
            "contracts of version 1 take no server.momentum or server.rate: give it to "
            "`fl-chain owner upgrade --set`"
        )
    owner.check_tallies()
    owner.check_finality()

    ids, next_id = enrolled_ids(roster)
    ids |= {new: ids[old] for new, old in rekeyed.items() if old in ids}
    write_draft(path, tomlkit.dumps(document).encode())
    wanted = membership_of(file, ids, next_id)
    stays_stopped = owner.contract.status().models == 0 and not go_on
    roster.amend(owner.identity, replace(wanted, models=0) if stays_stopped else wanted)
    publish_draft(path)


def stop(owner: Party) -> None:
    """Lets no further round open. A round that is under way is played to its end."""
    roster = owner.contract.registry
    check_owner(owner)
    roster.amend(owner.identity, replace(roster.membership(), models=0))


def publish(
    owner: Party, make_model: Callable[[], WholeModel], is_own: bool
) -> tuple[Model, dict[str, str]]:
    """Commits the first model and hands it to the edges, with its frozen base. Returns it, with
    each refusal by the edge's name. Both are saved beside the file first, so that this can be
    repeated. Once rounds have moved the model, only the base is left to hand out.

    A model that `is_own` is one that clients cannot make from the seed. They take it only by its
    hash, so that goes into the file.
    """
    check_owner(owner)
    if owner.file.plan.columns:
        raise InputError("the sites have yet to agree on the schema: run `fl-chain schema` first")
    status = owner.join()
    saved = owner.file.path.with_suffix(".first.safetensors")
    saved_base = owner.file.path.with_suffix(".base.safetensors")

    def save(whole: WholeModel) -> None:
        if whole.base:
            write_durably(saved_base, *file_of(whole.base))
        write_durably(saved, whole.data)

    model: Model
    if not any(status.model_hash):
        save(model := make_model())
        if is_own:
            assign(document := read_document(owner.file.path), {"first_model": model.hash.hex()})
            save_document(owner.file.path, document)
        owner.contract.publish_model(owner.identity, model)
    else:
        model = Model(saved.read_bytes()) if saved.exists() else make_model()
        first = owner.contract.lineage[0].first_event("ModelCommitted")
        has_base_to_give = model.layout.base and first and first.args["modelHash"] == model.hash
        if model.hash != status.model_hash and not has_base_to_give:
            raise InputError(
                "another model is committed already, and only the edges' votes change it"
            )
        if isinstance(model, WholeModel):
            save(model)
    requests: list[Request[None]] = []
    if not any(status.model_hash) or model.hash == status.model_hash:
        requests.append(PutModel(model.hash, model.data))
    if pin := model.layout.base:
        if not saved_base.exists():
            raise InputError(f"{saved_base} is gone: copy it from the folder bases/ of any edge")
        requests.append(PutBase(bytes.fromhex(pin.hash), FileBlob(saved_base)))
    refusals: dict[str, str] = {}
    with owner.edge_transport(status) as link:
        # All edges get the model first, as rounds need not wait for the base.
        for request, (index, edge) in product(requests, enumerate(owner.file.plan.edge)):
            try:
                if edge.name not in refusals:
                    link.send(index, request)
            except Refusal as refusal:
                refusals[edge.name] = str(refusal)
    return model, refusals


def check_owner(party: Party) -> None:
    if (actual := party.contract.registry.owner()) != party.identity.address:
        raise InputError(
            f"the owner is {to_checksum_address(actual)}, but {party.key} is {party.account}"
        )


def enrolled_ids(roster: RosterContract) -> tuple[dict[Address, ClientId], int]:
    """The id of each enrolled client, and the id that the next new one gets."""
    standings = roster.standings()
    return {s.account: ClientId(id_) for id_, s in enumerate(standings) if s.enrolled}, len(
        standings
    )


def membership_of(
    file: FederationFile, ids: Mapping[Address, ClientId], next_id: int
) -> Membership:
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
