"""Checks that a federation's contracts are fl-chain's own, and not an owner's look-alikes."""

from collections.abc import Iterator

from eth_hash.auto import keccak

from fl_chain.chain.abi import Artifact
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.node import created_address, from_hex, to_hex
from fl_chain.chain.releases import is_released, releases_with
from fl_chain.protocol.parameters import Address

# These lead to the deployments. A federation of version 1 has no such event.
_CONSTRUCTORS_EVENTS = {"roster": "Chartered", "federation": "Founded", "tallies": "Founded"}
_NAMES = {"roster": "Roster", "watermarks": "Watermarks", "tallies": "Tallies"}


def code_hashes(contract: FederationContract) -> dict[str, bytes]:
    """The Keccak hash of each of a federation's contracts, by its job."""
    return {
        job: keccak(contract.rule_code if job == "rule" else contract.node.code(address))
        for job, address in contract.parts().items()
    }


def foreign_parts(contract: FederationContract) -> Iterator[str]:
    """The jobs, the rule's aside, whose contracts are not those of any release.

    The code alone is not enough: another constructor could leave the same code over a state of its
    choice, such as a model that no edge voted for. So the deployments are checked too.
    """
    main = "SealedFederation" if contract.kind.sealed else "Federation"
    for job, address in contract.parts().items():
        if job == "rule":
            continue
        name = _NAMES.get(job, main)
        event = _CONSTRUCTORS_EVENTS.get(job) if contract.kind.version > 1 else None
        is_ours = is_released(name, contract.node.code(address))
        if not is_ours or (event and not _was_deployed_as(contract, address, name, event)):
            yield job


def _was_deployed_as(contract: FederationContract, address: Address, name: str, event: str) -> bool:
    """Finds the deployment by its block and index, as RPC nodes forget old transactions' hashes."""
    node, topics = contract.node, [to_hex(contract.artifact.topic(event))]
    if (log := node.first_log(address, topics, contract.registry.first_block())) is None:
        return False
    place = log["blockNumber"], log["transactionIndex"]
    sent = node.request("eth_getTransactionByBlockNumberAndIndex", *place)
    created = created_address(from_hex(sent["from"]), int(sent["nonce"], 16))
    creations = tuple(Artifact(name, folder).bytecode for folder in releases_with(name))
    return (
        not sent.get("to") and created == address and from_hex(sent["input"]).startswith(creations)
    )
