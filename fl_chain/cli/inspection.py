"""The commands that look at a run, or at a live federation, through its chain."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from fl_chain.cli.common import AsJson, commands
from fl_chain.cli.parties import PassphraseFile, ViewerKey
from fl_chain.errors import InputError

if TYPE_CHECKING:
    from fl_chain.chain.contract import FederationContract
    from fl_chain.deployment.federation_file import FederationFile
    from fl_chain.deployment.viewing import KeySource
    from fl_chain.explorer.history import History

app = commands()

Target = Annotated[
    Path | None, typer.Argument(metavar="[DIR]", help="A run folder, or a federation's file.")
]
Rpc = Annotated[str | None, typer.Option(metavar="URL", help="The node of a live chain.")]
Contract = Annotated[str | None, typer.Option(metavar="ADDRESS", help="The federation on it.")]


class Live(NamedTuple):
    """A federation on a live chain, and its file if the user gave one."""

    contract: "FederationContract"
    file: "FederationFile | None"


def live(target: Path | None, rpc: str | None, contract: str | None) -> Live | None:
    """Finds the live federation that the arguments name; None if the target is a run folder."""
    if target and contract:
        raise InputError("give a folder or a file, or --rpc and --contract, but not both")
    if target and target.is_dir():
        return None
    if target and not target.exists():
        raise InputError(f"there is no folder or file {target}")
    from fl_chain.chain.contract import FederationContract
    from fl_chain.chain.node import Node
    from fl_chain.deployment.members import as_account
    from fl_chain.protocol.parameters import Address

    if target:
        from fl_chain.deployment.federation_file import FederationFile
        from fl_chain.deployment.party import Reader

        file = FederationFile.load(target)
        return Live(Reader(file, rpc).contract, file)
    if not rpc or not contract:
        raise InputError("give a run folder, a federation's file, or both --rpc and --contract")
    try:
        return Live(FederationContract(Node(rpc), Address(as_account(contract))), None)
    except ValueError as error:
        raise InputError(f"--contract cannot be {contract!r}: {error}") from None


@contextmanager
def _viewing_keys(
    found: Live | None, rpc: str | None, key: Path | None, passphrase_file: Path | None
) -> "Iterator[KeySource | None]":
    """Yields the edges' viewing keys, if `--key` was given and there is anything to unseal."""
    from fl_chain.deployment.party import Party
    from fl_chain.deployment.viewing import keys_at_edges

    if key and not (found and found.file):
        raise InputError(
            "--key goes with a federation's file, which says where its edges are; a run folder "
            "holds its own viewing keys"
        )
    if key and found and found.file and found.contract.kind.sealed:
        party = Party(found.file, rpc, key=key, passphrase_file=passphrase_file)
        with keys_at_edges(party) as keys:
            yield keys
    else:
        yield None


def _history(target: Path | None, found: Live | None) -> "History":
    from fl_chain.explorer.history import History
    from fl_chain.explorer.ledger import ChainReader, Ledger

    ledger = ChainReader(found.contract).read() if found else Ledger.of_folder(Path(str(target)))
    return History(ledger)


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
    key: ViewerKey = None,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Serve a block explorer for a run, or for a live federation."""
    from fl_chain.chain.node import to_hex
    from fl_chain.explorer.server import FolderExplorer, LiveExplorer

    found = live(target, rpc, contract)
    names = (
        {to_hex(a): name for a, name in found.file.names.items()} if found and found.file else {}
    )
    with _viewing_keys(found, rpc, key, passphrase_file) as keys:
        explorer = (
            LiveExplorer(found.contract, names, keys)
            if found
            else FolderExplorer(Path(str(target)), rpc_port)
        )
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
    key: ViewerKey = None,
    passphrase_file: PassphraseFile = None,
    as_json: AsJson = False,
) -> None:
    """Check a run from its calldata and events. Fails on any mismatch, and on any verdict
    that it should have been able to check. Sealed verdicts take a key."""
    from fl_chain.explorer.audit import audit
    from fl_chain.explorer.unsealing import KeysInFolder, Unsealer

    found = live(target, rpc, contract)
    folder = None if found else target
    with _viewing_keys(found, rpc, key, passphrase_file) as keys:
        unsealer = Unsealer(KeysInFolder.find(folder) if folder else keys)
        history = unsealer.unseal(_history(target, found))
    report = audit(history, folder, model, found.file if found else None)
    print(json.dumps(report.document(), indent=2) if as_json else "\n".join(report.lines()))
    raise typer.Exit(report.passed is False)


@app.command()
def sources(
    target: Target = None,
    rpc: Rpc = None,
    contract: Contract = None,
    out: Annotated[Path, typer.Option(metavar="DIR")] = Path("sourcify"),
) -> None:
    """Export the contracts' metadata and sources, for Otterscan and Blockscout."""
    from fl_chain.explorer.sourcify import export

    print(*export(_history(target, live(target, rpc, contract)), out), sep="\n")
