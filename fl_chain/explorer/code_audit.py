"""Checks that a federation's contracts are fl-chain's own. Other code could emit any event."""

from collections.abc import Iterator

from eth_abi.exceptions import DecodingError
from eth_utils.address import to_checksum_address

from fl_chain.chain.abi import Artifact
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.deployed import NoContract
from fl_chain.chain.node import address_from
from fl_chain.chain.provenance import foreign_parts
from fl_chain.chain.releases import releases_with
from fl_chain.deployment.differences import code_differences
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.errors import InputError, Reverted
from fl_chain.explorer.history import History
from fl_chain.protocol.parameters import VERSION_1


def code_mismatches(history: History, file: FederationFile | None) -> Iterator[str]:
    """Names each contract whose code is no release's, or not the one in the federation's `file`.
    On a live chain that includes its predecessors' contracts. The rule may be anyone's."""
    ledger = history.ledger
    if ledger.node is None:
        yield from _in_folder(history)
        return
    try:
        yield from _on_chain(FederationContract(ledger.node, address_from(ledger.federation)), file)
    except (Reverted, NoContract, DecodingError) as error:
        yield f"one of its contracts or predecessors does not answer as fl-chain's do: {error}"


def _on_chain(contract: FederationContract, file: FederationFile | None) -> Iterator[str]:
    if file:
        yield from (difference.text for difference in code_differences(file, contract))
        return
    for earlier in contract.lineage:
        yield from (_foreign(job, earlier.address) for job in foreign_parts(earlier))


def _in_folder(history: History) -> Iterator[str]:
    """Goes by the deployments' calldata, which also holds the code of all that they create."""
    ledger = history.ledger
    for address, name in history.deployed.items():
        try:
            creation = ledger.code_of(address)
        except InputError:  # a malformed transaction
            creation = b""
        releases = (Artifact(name, folder) for folder in releases_with(name))
        found = next((a for a in releases if creation.startswith(a.bytecode)), None)
        if found is None:
            yield _foreign(ledger.contracts[address].lower(), address_from(ledger.federation))
        # The version decides which crowd floor the verdicts are held to.
        elif address == ledger.federation and found.has("Founded") == (history.kind == VERSION_1):
            yield f"the events are of version {history.kind.version}, but the code is not"


def _foreign(job: str, federation: bytes) -> str:
    return f"the {job} of {to_checksum_address(federation)} is no contract of any release"
