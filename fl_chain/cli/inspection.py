"""The commands that look at a run, or at a live federation, through its chain."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fl_chain.cli.common import AsJson, commands
from fl_chain.errors import InputError

if TYPE_CHECKING:
    from fl_chain.chain.contract import FederationContract
    from fl_chain.explorer.history import History

app = commands()

Target = Annotated[
    Path | None, typer.Argument(metavar="[DIR]", help="A run folder, or a federation's file.")
]
Rpc = Annotated[str | None, typer.Option(metavar="URL", help="The node of a live chain.")]
Contract = Annotated[str | None, typer.Option(metavar="ADDRESS", help="The federation on it.")]


def live(
    target: Path | None, rpc: str | None, contract: str | None
) -> "tuple[FederationContract, dict[str, str]] | None":
    """Finds the live federation that the arguments name. Returns its contract and its members'
    names, or None if the target is a run folder."""
    if target and contract:
        raise InputError("give a folder or a file, or --rpc and --contract, but not both")
    if target and target.is_dir():
        return None
    if target and not target.exists():
        raise InputError(f"there is no folder or file {target}")
    from fl_chain.chain.contract import FederationContract
    from fl_chain.chain.node import Node, to_hex
    from fl_chain.deployment.members import as_account
    from fl_chain.protocol.parameters import Address

    if target:
        from fl_chain.deployment.federation_file import FederationFile
        from fl_chain.deployment.party import Reader

        file = FederationFile.load(target)
        return Reader(file, rpc).contract, {to_hex(a): name for a, name in file.names.items()}
    if not rpc or not contract:
        raise InputError("give a run folder, a federation's file, or both --rpc and --contract")
    try:
        return FederationContract(Node(rpc), Address(as_account(contract))), {}
    except ValueError as error:
        raise InputError(f"--contract cannot be {contract!r}: {error}") from None


def _history(target: Path | None, rpc: str | None, contract: str | None) -> "History":
    from fl_chain.explorer.history import History
    from fl_chain.explorer.ledger import ChainReader, Ledger

    found = live(target, rpc, contract)
    return History(ChainReader(found[0]).read() if found else Ledger.of_folder(Path(str(target))))


@app.command()
def explore(
    target: Target = None,
    rpc: Rpc = None,
    contract: Contract = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="On loopback; by default 8000, if free.")
    ] = None,
    rpc_port: Annotated[
        int,
        typer.Option(min=0, max=65535, help="Opens a folder's chain to web pages, as Otterscan."),
    ] = 0,
) -> None:
    """Serve a block explorer for a run, or for a live federation."""
    from fl_chain.explorer.server import FolderExplorer, LiveExplorer

    found = live(target, rpc, contract)
    explorer = LiveExplorer(*found) if found else FolderExplorer(Path(str(target)), rpc_port)
    with explorer.serving(port) as url:
        print(f"Open {url} (Ctrl-C stops it)", flush=True)
        explorer.keep_up()


@app.command()
def audit(
    target: Target = None,
    rpc: Rpc = None,
    contract: Contract = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Say which round committed this model.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a run from its calldata and events alone. Fails on any mismatch, and on any
    verdict that it could not check."""
    from fl_chain.explorer.audit import audit

    folder = target if target and target.is_dir() else None
    report = audit(_history(target, rpc, contract), folder, model)
    document = {"passed": report.passed, **asdict(report)}
    print(json.dumps(document, indent=2) if as_json else "\n".join(report.lines()))
    raise typer.Exit(not report.passed)


@app.command()
def sources(
    target: Target = None,
    rpc: Rpc = None,
    contract: Contract = None,
    out: Annotated[Path, typer.Option(metavar="DIR")] = Path("sourcify"),
) -> None:
    """Export the contracts' metadata and sources, for Otterscan and Blockscout."""
    from fl_chain.explorer.sourcify import export

    print(*export(_history(target, rpc, contract), out), sep="\n")
