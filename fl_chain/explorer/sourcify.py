"""What standard explorers need to decode the contracts: Sourcify's layout, and solc's input."""

import json
from pathlib import Path

from eth_utils.address import to_checksum_address

from fl_chain.assets import npm_modules
from fl_chain.chain.node import address_from
from fl_chain.chain.releases import claimed_release, created_by
from fl_chain.explorer.history import History
from fl_chain.protocol.rules import RULES


def metadata_files(history: History) -> dict[str, Path]:
    """The compiler's metadata of each contract, by its path in a Sourcify repository. Code that
    no release of fl-chain has is left out."""
    contracts = history.deployed
    if history.rule in RULES:
        contracts[history.rule_address] = RULES[history.rule].contract
    root, files = f"contracts/full_match/{history.ledger.chain_id}", {}
    for address, name in contracts.items():
        if (release := claimed_release(name, history.ledger.code_of(address))) is None:
            continue
        created = created_by(address_from(address)) if address == history.ledger.federation else {}
        if history.kind.sealed:  # its edges do the weighing
            created.pop("Weigher", None)
        for part, account in {name: address_from(address), **created}.items():
            if (path := release / f"{part}.metadata.json").is_file():
                files[f"{root}/{to_checksum_address(account)}/metadata.json"] = path
    return files


def export(history: History, out: Path) -> list[Path]:
    """Writes each contract's metadata, sources and compiler input under `out`, in Sourcify's
    layout. Returns the folders that it wrote, one for each contract."""
    modules = npm_modules("openzeppelin", "OpenZeppelin's sources")
    folders = []
    for place, path in metadata_files(history).items():
        metadata, folder = json.loads(path.read_bytes()), (out / place).parent
        own = json.loads(path.with_name("sources.json").read_bytes())
        sources = {
            name: own.get(name) or (modules / name.removeprefix("node_modules/")).read_text("utf-8")
            for name in metadata["sources"]
        }
        settings = {k: v for k, v in metadata["settings"].items() if k != "compilationTarget"}
        settings["outputSelection"] = {"*": {"*": ["abi", "evm.bytecode", "evm.deployedBytecode"]}}
        contents = {name: {"content": text} for name, text in sources.items()}
        request = {"language": "Solidity", "sources": contents, "settings": settings}
        files = {"metadata.json": path.read_text("utf-8"), "input.json": json.dumps(request)}
        for name, text in (files | {f"sources/{name}": t for name, t in sources.items()}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
        folders.append(folder)
    return folders
