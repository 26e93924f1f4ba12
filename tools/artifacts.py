"""Compiles the contracts into the artifacts that ship in the package."""

import json
from contextlib import chdir
from pathlib import Path

import solcx
import yaml

ROOT = Path(__file__).parent.parent
SHIPPED = ROOT / "fl_chain" / "chain" / "artifacts"
DEPLOYED = ("Federation", "SealedFederation", "Roster", "Watermarks", "Tallies")
# Federation's constructor creates these, so explorers need their metadata and nobody their code.
CREATED = ("Interpolator", "Weigher")


def compile_artifacts() -> dict[str, str]:
    """The text of each file that the package ships, by its name."""
    compiler = yaml.safe_load((ROOT / "brownie-config.yaml").read_text())["compiler"]
    solc = compiler["solc"]
    paths = [ROOT / f"contracts/{name}.sol" for name in DEPLOYED + CREATED]
    paths += sorted(ROOT.glob("contracts/rules/*.sol"))
    sources = {path.relative_to(ROOT).as_posix(): path for path in paths}
    request = {
        "language": "Solidity",
        "sources": {name: {"content": path.read_text()} for name, path in sources.items()},
        "settings": {
            "evmVersion": compiler["evm_version"],
            "optimizer": solc["optimizer"],
            "remappings": solc["remappings"],
            "outputSelection": {
                name: {"*": ["abi", "evm.bytecode.object", "metadata"]} for name in sources
            },
        },
    }
    with chdir(ROOT):
        output = solcx.compile_standard(request, solc_binary=f"tools/solc-v{solc['version']}")
    artifacts, used = {}, set[str]()
    for name, path in sources.items():
        contract = output["contracts"][name][path.stem]
        artifact = {"abi": contract["abi"], "bytecode": contract["evm"]["bytecode"]["object"]}
        if path.stem not in CREATED:
            artifacts[f"{path.stem}.json"] = json.dumps(artifact, indent=1) + "\n"
        artifacts[f"{path.stem}.metadata.json"] = contract["metadata"]
        used.update(json.loads(contract["metadata"])["sources"])
    # Explorers want the sources; OpenZeppelin's come from npm when they are asked for.
    own = {
        name: (ROOT / name).read_text() for name in sorted(used) if name.startswith("contracts/")
    }
    artifacts["sources.json"] = json.dumps(own, indent=1) + "\n"
    return artifacts


if __name__ == "__main__":
    for file_name, text in compile_artifacts().items():
        (SHIPPED / file_name).write_text(text)
