"""The commands of a federation's edges and clients."""

import json
import logging
import os
import signal
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from fl_chain.cli.common import AsJson, Assignments, commands
from fl_chain.errors import InputError

if TYPE_CHECKING:
    from fl_chain.deployment.party import Party

app = commands()

File = Annotated[Path, typer.Argument(metavar="FEDERATION.TOML", help="The public file.")]
Key = Annotated[Path, typer.Option(metavar="FILE", help="This party's keystore.")]
ViewerKey = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="An edge's or an auditor's keystore, to see sealed rounds."),
]
PassphraseFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Otherwise FL_CHAIN_PASSPHRASE, or the terminal, gives it."),
]
Rpc = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar="FL_CHAIN_RPC", help="Your own node, in place of the file's."
    ),
]
MaxFee = Annotated[float, typer.Option(min=0, metavar="GWEI", help="The most to pay for one gas.")]
State = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Its durable state; by default beside the key.")
]
Data = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SOURCE", help="Your own file, folder or module:function; may be repeated."
    ),
]
Verbose = Annotated[bool, typer.Option("--verbose", help="Log every obstacle.")]

MAX_FEE = 500
_REPEAT_SECONDS = 60


class _NoRepeats(logging.Filter):
    """Drops a log line that was written within the last minute. A party tries again every moment,
    and would say the same each time."""

    def __init__(self) -> None:
        self._said: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        now, text = time.monotonic(), record.getMessage()
        self._said = {t: at for t, at in list(self._said.items()) if now < at + _REPEAT_SECONDS}
        return self._said.setdefault(text, now) == now


def start_log(verbose: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(_NoRepeats())
    logger = logging.getLogger("fl_chain")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)


def open_party(
    file: Path, key: Path, passphrase_file: Path | None, rpc: str | None, max_fee: float = MAX_FEE
) -> "Party":
    from fl_chain.deployment.federation_file import FederationFile
    from fl_chain.deployment.party import Party

    loaded = FederationFile.load(file)
    return Party(loaded, rpc, int(max_fee * 10**9), key=key, passphrase_file=passphrase_file)


def _exit_on_signal() -> None:
    """Makes SIGTERM end the program at once. A party is safe to stop at any instant."""
    # An exception could land while a library holds a lock, and hang the clean-up at exit.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


@app.command()
def keygen(
    key: Annotated[Path, typer.Argument(metavar="FILE", help="The keystore to write.")],
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Where others reach it: for an edge.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="By default, the file's.")] = None,
    auditor: Annotated[bool, typer.Option("--auditor", help="Print an auditor's card.")] = False,
    size: Annotated[
        int | None, typer.Option(min=1, help="A client's count of examples, which becomes public.")
    ] = None,
    existing: Annotated[bool, typer.Option("--existing", help="Only print a key's card.")] = False,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Make an encrypted key, and print its public card for the federation's file."""
    import tomlkit

    from fl_chain.config.validation import validated
    from fl_chain.deployment import keys, members
    from fl_chain.protocol.identity import Identity

    if auditor and url:
        raise InputError("--url is for an edge, which sees sealed rounds without being an auditor")
    if size and (auditor or url):
        raise InputError("--size is for a client: edges and auditors have no data")
    name = name or key.stem
    validated(members.Card, members.card_of(Identity(), name, url, size=size), "")
    identity = (keys.load_key if existing else keys.create_key)(key, passphrase_file)
    print("\n" + tomlkit.dumps(members.card_of(identity, name, url, auditor, size)), end="")


@app.command()
def edge(
    file: File,
    key: Key,
    state: State = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="By default, the port of its URL.")
    ] = None,
    certificate: Annotated[
        Path | None, typer.Option(metavar="PEM", help="From an authority, in place of its own.")
    ] = None,
    certificate_key: Annotated[Path | None, typer.Option(metavar="PEM")] = None,
    behind_proxy: Annotated[
        bool, typer.Option("--behind-proxy", help="Plain HTTP on loopback; a proxy does the TLS.")
    ] = False,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
    verbose: Verbose = False,
) -> None:
    """Run an edge, until it is stopped."""
    from fl_chain.deployment.edge_service import Listening, run_edge

    start_log(verbose)
    party = open_party(file, key, passphrase_file, rpc, max_fee)
    listening = Listening(listen, certificate, certificate_key, behind_proxy)
    _exit_on_signal()
    run_edge(party, listening, state)


@app.command()
def client(
    file: File,
    key: Key,
    data: Data = None,
    assignments: Assignments = None,
    mark: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A watermark key to mark the model with.")
    ] = None,
    state: State = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR|FILE", help="The models and schema; by default in its state."),
    ] = None,
    reproducible: Annotated[
        bool,
        typer.Option(
            "--reproducible",
            help="Train with a simulation's public randomness; on a local chain only.",
        ),
    ] = False,
    rpc: Rpc = None,
    passphrase_file: PassphraseFile = None,
    verbose: Verbose = False,
) -> None:
    """Train on your own data in every round, and save the final model.

    --set takes what concerns this client alone: data.*, privacy.*, leakage.*, watermark.*,
    tallies, train.device, flower.client and flower.node.NAME.
    """
    from fl_chain.config.loading import layers
    from fl_chain.deployment.client_service import run_client
    from fl_chain.deployment.output import check_output
    from fl_chain.deployment.participant import ClientOptions

    start_log(verbose)
    party = open_party(file, key, passphrase_file, rpc)
    local = [*layers(None, assignments or []), {"data.source": data} if data else {}]
    party.file.settings(local)
    if out:
        check_output(out)
    _exit_on_signal()
    saved = run_client(party, ClientOptions(local, mark, reproducible), state, out)
    print(f"the federation has stopped; its model is saved in {saved}")


@app.command()
def model(
    file: File,
    key: Key,
    out: Annotated[Path, typer.Option(metavar="FILE")] = Path("model.safetensors"),
    trained_only: Annotated[
        bool, typer.Option("--trained-only", help="Leave out the frozen base, as the chain does.")
    ] = False,
    rpc: Rpc = None,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Download the committed model, with its frozen base, as any member."""
    if out.exists():
        raise InputError(f"{out} exists: choose another --out")
    party = open_party(file, key, passphrase_file, rpc)
    from fl_chain.files import write_durably
    from fl_chain.model_files import keep_base
    from fl_chain.protocol.base import WholeModel

    fetched = party.download_model()
    if trained_only:
        write_durably(out, fetched.data)
    else:
        with TemporaryDirectory(dir=out.parent, ignore_cleanup_errors=True) as folder:
            pin = fetched.layout.base
            base = keep_base(Path(folder, "base"), party.download_base(pin)) if pin else {}
            write_durably(out, *WholeModel(fetched, base).file())
    print(f"model {fetched.hash.hex()} saved in {out}")


@app.command()
def status(
    file: File,
    rpc: Rpc = None,
    key: ViewerKey = None,
    passphrase_file: PassphraseFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the round, the edges' health and funds, and the clients' records. Needs no key; with
    one, it adds each client's weight and score in the last judged round."""
    from fl_chain.deployment import report
    from fl_chain.deployment.federation_file import FederationFile
    from fl_chain.deployment.party import Reader

    if key:
        party = open_party(file, key, passphrase_file, rpc)
        found = report.gather(party) | {"verdict": report.last_verdict(party)}
    else:
        found = report.gather(Reader(FederationFile.load(file), rpc))
    print(json.dumps(found, indent=2) if as_json else "\n".join(report.lines(found)))
