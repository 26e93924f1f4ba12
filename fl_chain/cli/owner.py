"""The commands of a federation's owner."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fl_chain.cli.common import Assignments, commands
from fl_chain.cli.parties import (
    MAX_FEE,
    Data,
    File,
    Key,
    MaxFee,
    PassphraseFile,
    Rpc,
    open_party,
    start_log,
)
from fl_chain.errors import InputError, Refusal

if TYPE_CHECKING:
    from fl_chain.deployment.party import Party

app = commands("The owner's work. Each change holds from the next round on.")

Cards = Annotated[list[Path], typer.Argument(metavar="CARD.TOML...", help="As keygen prints them.")]
Artifacts = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Compiled contracts, for a rule of your own.")
]


def deploy(
    file: File,
    key: Key,
    artifacts: Artifacts = None,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Deploy the contracts that a federation's file describes, and write their address into it."""
    from fl_chain.chain.abi import SHIPPED
    from fl_chain.deployment import owner

    party = open_party(file, key, passphrase_file, rpc, max_fee)
    _print_sizes(party)
    print(f"deployed {owner.deploy(party, artifacts or SHIPPED)}")
    then = "the edges and the clients, and run `fl-chain schema`"
    then = then if party.file.plan.columns else "the edges, and run `fl-chain owner publish`"
    print(f"next: give {file} to every party, start {then}")


def _print_sizes(party: "Party") -> None:
    from fl_chain.deployment.sizes import describe_sizes

    for line in describe_sizes(party.file):
        print(line)


def _amend(
    party: "Party",
    edit: Callable[[Any], Any],
    assignments: Sequence[str] | None,
    go_on: bool = False,
) -> None:
    from fl_chain.deployment import owner

    before = party.file.enrolment, party.file.thresholds
    owner.amend(party, edit, assignments or [], go_on)
    if before != (party.file.enrolment, party.file.thresholds):
        _print_sizes(party)
    print(f"this holds from the next round on; give the new {party.file.path} to every party")


@app.command()
def publish(
    file: File,
    key: Key,
    weights: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Safetensors to start from, as a trained model's."),
    ] = None,
    data: Data = None,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Commit the first model, and hand it to the edges. Rounds then begin."""
    from fl_chain.deployment import owner, training

    party = open_party(file, key, passphrase_file, rpc, max_fee)
    settings = party.file.settings([{"data.source": data}] if data else [])
    schema = party.file.plan.declared_schema
    is_own = bool(weights or data or settings.flower.client)
    model, refusals = owner.publish(
        party, lambda: training.first_model(settings, schema, bool(data), weights), is_own
    )
    failures = "".join(f"; {name}: {reason}" for name, reason in refusals.items())
    taken = len(party.file.edges) - len(refusals)
    if taken <= settings.thresholds.faulty:
        raise Refusal(
            f"only {taken} edges took the model, so start them and run this again{failures}"
        )
    print(f"published {model.hash.hex()} to {taken} edges{failures}")
    if is_own:
        print(
            f"clients take this model by its hash, which is now in {file}: give them the new file"
        )


@app.command()
def enrol(
    file: File,
    cards: Cards,
    key: Key,
    assignments: Assignments = None,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Add clients, edges or auditors."""
    from fl_chain.deployment import editing

    _amend(open_party(file, key, passphrase_file, rpc, max_fee), editing.enrol(cards), assignments)


@app.command()
def remove(
    file: File,
    names: Annotated[list[str], typer.Argument(metavar="NAME...")],
    key: Key,
    assignments: Assignments = None,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Remove clients, edges or auditors."""
    from fl_chain.deployment import editing

    _amend(open_party(file, key, passphrase_file, rpc, max_fee), editing.remove(names), assignments)


@app.command()
def rotate(
    file: File,
    name: Annotated[str, typer.Argument(metavar="NAME")],
    card: Annotated[Path, typer.Argument(metavar="CARD.TOML", help="The new key's card.")],
    key: Key,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Give a client or an edge a new key. A client keeps its id and its record."""
    from fl_chain.deployment import editing

    _amend(open_party(file, key, passphrase_file, rpc, max_fee), editing.rotate(name, card), None)


@app.command("set")
def set_(
    file: File,
    key: Key,
    assignments: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Change settings, and bring the chain in line with the file. This also ends a stop.

    \b
    Example: fl-chain owner set federation.toml deadlines.upload=2h rounds=500 --key owner.json
    """
    _amend(
        open_party(file, key, passphrase_file, rpc, max_fee),
        lambda _: None,
        assignments,
        go_on=True,
    )


@app.command()
def stop(
    file: File,
    key: Key,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Let no further round open. Clients then save the model and exit."""
    from fl_chain.deployment import owner

    owner.stop(open_party(file, key, passphrase_file, rpc, max_fee))
    print("no further round will open; `fl-chain owner set` lets them go on")


@app.command()
def upgrade(
    file: File,
    key: Key,
    assignments: Assignments = None,
    artifacts: Artifacts = None,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Move the federation, with its members and its model, to this release's contracts.

    They are sealed unless the file says otherwise. --set may also change what the old contracts
    fixed: distances, viewing, rule, colluding_edges and faulty_edges.
    """
    from fl_chain.chain.abi import SHIPPED
    from fl_chain.deployment.upgrade import upgrade

    start_log()
    party = open_party(file, key, passphrase_file, rpc, max_fee)
    print(f"upgraded to {upgrade(party, assignments or [], artifacts or SHIPPED)}")
    _print_sizes(party)
    print(f"next: give the new {file} to every party; rounds go on once they have it")


@app.command()
def hand_over(
    file: File,
    key: Key,
    to: Annotated[
        str | None, typer.Option(metavar="ACCOUNT", help="Without it, this key takes over.")
    ] = None,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Pass the ownership to another key: once with the old key and --to, then once with the new."""
    from fl_chain.deployment.members import as_account
    from fl_chain.protocol.parameters import Address

    party = open_party(file, key, passphrase_file, rpc, max_fee)
    party.refuse_public_keys()
    if to is None:
        party.contract.registry.take_over(party.identity)
        return print(f"{party.account} is now the owner")
    try:
        successor = Address(as_account(to))
    except ValueError as error:
        raise InputError(f"--to cannot be {to!r}: {error}") from None
    party.contract.registry.hand_over(party.identity, successor)
    return print(f"{to} may now take over, with this command and no --to")
