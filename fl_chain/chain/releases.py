"""Tells which release of fl-chain a deployed contract came from.

`artifacts/` holds the present contracts, and `artifacts/vN/` those of each earlier release. Those
never change: stored runs and running federations still have them deployed.
"""

import re
from pathlib import Path

from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.bytecode import PUSH32, instructions
from fl_chain.chain.node import created_address
from fl_chain.protocol.parameters import Address

# solc ends each contract's code with the hash of its metadata, which covers its sources.
_METADATA_HASH = re.compile(rb"\xa2\x64ipfs\x58\x22(.{34})", re.DOTALL)
_AFTER_HASH = 11  # the compiler's version, and the length of all this
# In creation code, the code to deploy follows the constructor's RETURN and an INVALID.
_RUNTIME_START = re.compile(rb"\xf3\xfe(?=\x60\x80\x60\x40\x52)")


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
        name: created_address(federation, nonce)
        for nonce, name in enumerate(("Interpolator", "Weigher"), 1)
    }


def is_released(contract: str, code: bytes) -> bool:
    """Whether deployed code is that of this contract, or of one it creates, in some release."""
    return any(is_code_of(Artifact(contract, folder), code) for folder in releases_with(contract))


def is_code_of(artifact: Artifact, code: bytes) -> bool:
    """Whether deployed code is, byte for byte, one that the artifact deploys, but for the values
    that a constructor writes in place of its immutables."""
    for template in runtime_codes(artifact):
        if len(template) == len(code):
            blanked = bytearray(code)
            for offset, opcode in instructions(template):
                if opcode == PUSH32 and not any(template[offset + 1 : offset + 33]):
                    blanked[offset + 1 : offset + 33] = bytes(32)
            if blanked == template:
                return True
    return False


def runtime_codes(artifact: Artifact) -> list[bytes]:
    """The code that an artifact deploys, then that of each contract that it creates. Their
    immutables are zero."""
    creation, codes = artifact.bytecode, []
    for start in _RUNTIME_START.finditer(creation):
        trailer = _METADATA_HASH.search(creation, start.end())
        codes.append(creation[start.end() : trailer.end() + _AFTER_HASH if trailer else None])
    return codes
