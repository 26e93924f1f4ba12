"""A party's state folder: whose it is, and how it follows a federation to new contracts."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eth_utils.address import to_checksum_address
from filelock import FileLock, Timeout

from fl_chain.chain.contract import FederationContract
from fl_chain.errors import InputError
from fl_chain.files import write_durably

_FORMAT = 1


def default_folder(key: Path, role: str, contract: FederationContract) -> Path:
    """Beside the key, and named by the federation's first contract, so that upgrades keep it."""
    first = contract.lineage[0].address.hex()[:8]
    return key.with_suffix(".state") / f"{role}-{contract.node.chain_id}-{first}"


@contextmanager
def locked_state(folder: Path, role: str, contract: FederationContract) -> Iterator[Path]:
    """Locks a folder for this process. Refuses one that holds anything but this role's state in
    this federation."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is using {folder}") from None
    try:
        _claim(folder, role, contract)
        yield folder
    finally:
        lock.release()


def _claim(folder: Path, role: str, contract: FederationContract) -> None:
    """Marks the folder as this contract's. It moves on from a predecessor's, and never back."""
    path, own = folder / "state.json", _label(role, contract)
    if not path.exists():
        if {entry.name for entry in folder.glob("[!.]*")} - {"lost+found"}:
            raise InputError(f"{folder} holds something else: choose an empty folder")
    elif (found := path.read_text("utf-8")) == own:
        return
    elif found in (_label(role, earlier) for earlier in contract.lineage):
        _check_ended(contract)
    else:
        raise InputError(
            f"{folder} is the state of {found}, not of {own}. A party that has moved to new "
            "contracts never goes back"
        )
    write_durably(path, own.encode())


def _check_ended(contract: FederationContract) -> None:
    """A predecessor of version 1 can be started again. If it was, both would open a sum on the
    model that was handed over."""
    handed = contract.first_event("TookOver")
    if handed is None or contract.lineage[-2].status().round != handed.args["round"]:
        raise InputError(
            "the old contracts have played on since the new ones took over, so these must not be "
            "used: the owner must upgrade again, from the old file"
        )


def _label(role: str, contract: FederationContract) -> str:
    address = to_checksum_address(contract.address)
    about = {"format": _FORMAT, "role": role, "chain": contract.node.chain_id, "contract": address}
    return json.dumps(about)
