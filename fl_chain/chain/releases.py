"""Tells which release of fl-chain a deployed contract came from.

`artifacts/` holds the present contracts, and `artifacts/vN/` those of each earlier release. Those
never change: stored runs and running federations still have them deployed.
"""

import re
from pathlib import Path

import rlp
from eth_hash.auto import keccak

from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.protocol.parameters import Address

# solc ends each contract's code with the hash of its metadata, which covers its sources.
_METADATA_HASH = re.compile(rb"\xa2\x64ipfs\x58\x22(.{34})", re.DOTALL)


def releases_with(contract: str) -> list[Path]:
    """The folder of each release that has a contract of this name, the present one first."""
    folders = [SHIPPED, *sorted(SHIPPED.glob("v[0-9]*"), reverse=True)]
    return [folder for folder in folders if (folder / f"{contract}.json").is_file()]


def claimed_release(contract: str, code: bytes) -> Path | None:
    """The release whose sources this code says that it was compiled from. That serves to look up
    sources, but proves nothing: anyone can append those bytes to other code."""
    claimed = set(_METADATA_HASH.findall(code))
    for folder in releases_with(contract):
        if claimed and claimed <= set(_METADATA_HASH.findall(Artifact(contract, folder).bytecode)):
            return folder
    return None


def created_by(federation: Address) -> dict[str, Address]:
    """Where the contracts are that a federation's constructor creates. Version 1 created none."""
    return {
        name: Address(keccak(rlp.encode([bytes(federation), nonce]))[12:])
        for nonce, name in enumerate(("Interpolator", "Weigher"), 1)
    }
