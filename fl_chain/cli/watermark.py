"""The commands that prove who made a model."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fl_chain.cli.common import AsJson, Assignments, Out, commands
from fl_chain.cli.inspection import Contract, Rpc, live
from fl_chain.cli.parties import MAX_FEE, Data, File, Key, MaxFee, PassphraseFile, open_party
from fl_chain.errors import FalseClaim, InputError

if TYPE_CHECKING:
    from fl_chain.chain.contract import FederationContract
    from fl_chain.watermark.key_file import OwnedKey
    from fl_chain.watermark.verification import Predict

app = commands("Each owner's private mark in the model, provable against the chain.")

Target = Annotated[
    Path, typer.Argument(metavar="DIR", help="A run folder, or a federation's file.")
]
ModelFile = Annotated[
    Path | None,
    typer.Option("--model", metavar="FILE", help="The suspect; by default the run's own."),
]
Architecture = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="Makes the module that the file fits.")
]
Predictor = Annotated[
    str | None,
    typer.Option("--predict", metavar="MODULE:FUNCTION", help="From inputs to classes or scores."),
]
MarkFile = Annotated[
    Path | None, typer.Option("--mark", metavar="FILE", help="A deployed client's watermark key.")
]

# What `check` adds about a claim of version 1, by whether it verifies.
_TOO_WEAK = (
    "; a claim of version 1 is charged for all that its proofs could hide, so its owner should "
    "make a new one with `fl-chain watermark claim`"
)
_UNTRUSTED = (
    "not verified, as a claim of version 1 can be forged with the help of the federation's owner "
    "or its edges. If you trust those, p = {:.2g}: give --trust-federation"
)


@dataclass(frozen=True)
class _Suspect:
    """The model to test for marks, as the command line names it. Code that the `target` names is
    run only if that `is_own`."""

    target: Path | None
    model: Path | None
    architecture: str | None
    predict: str | None
    is_own: bool = True

    def load(self, shape: Sequence[int], classes: int) -> "Predict":
        from fl_chain.config.functions import load_function
        from fl_chain.runs import stored_settings, whole_path
        from fl_chain.training.suspects import load_suspect

        if self.predict:
            return load_function("--predict", self.predict, ())
        named, path = [self.architecture], self.model
        if self.target and self.target.is_dir():
            named, path = (
                [*named, stored_settings(self.target).get("model")],
                path or whole_path(self.target),
            )
        elif self.target:
            from fl_chain.deployment.federation_file import FederationFile

            named.append(FederationFile.load(self.target).settings().model)
        if path is None:
            raise InputError("name the suspect: give --model or --predict")
        named = named if self.is_own else [self.architecture]
        return load_suspect(path, [name for name in named if name], shape, classes)


@contextmanager
def _federation(
    target: Path | None, rpc: str | None, contract: str | None
) -> Iterator["FederationContract"]:
    """Yields a live federation's contract, or that of a run folder's replayed chain."""
    from fl_chain.chain.archive import restore_chain

    if found := live(target, rpc, contract):
        yield found[0]
    else:
        with restore_chain(Path(str(target))) as restored:
            yield restored


def _own_key(mark: Path | None, passphrase_file: Path | None) -> "OwnedKey":
    from fl_chain.deployment.keys import passphrase
    from fl_chain.watermark.key_file import load_key

    if mark is None:
        raise InputError("give --mark, the file of your watermark key")
    return load_key(mark, lambda: passphrase(passphrase_file, mark))


@app.command()
def register(
    file: File,
    key: Key,
    mark: Annotated[Path, typer.Option(metavar="FILE", help="The watermark key to write.")],
    data: Data = None,
    assignments: Assignments = None,
    rpc: Rpc = None,
    max_fee: MaxFee = MAX_FEE,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Make a watermark key and commit to it on the chain. Then run the client with --mark."""
    from fl_chain.config.loading import layers
    from fl_chain.deployment.watermarks import register_mark

    party = open_party(file, key, passphrase_file, rpc, max_fee)
    local = [*layers(None, assignments or []), {"data.source": data} if data else {}]
    registered = register_mark(party, party.file.settings(local), bool(data), mark)
    print(f"registered mark {registered.id}; keep {mark} as safe as {key}")


@app.command()
def verify(
    target: Target,
    model: ModelFile = None,
    architecture: Architecture = None,
    predict: Predictor = None,
    mark: MarkFile = None,
    rpc: Rpc = None,
    passphrase_file: PassphraseFile = None,
    as_json: AsJson = False,
) -> None:
    """Test a model for each owner's mark, with the owners' keys."""
    from fl_chain.chain.watermarks import holder_of
    from fl_chain.simulation.watermarks import owners_in
    from fl_chain.watermark.verification import Finding, findings

    if target.is_dir():
        owners, bound = owners_in(target)
    else:
        owners = [_own_key(mark, passphrase_file)]
        with _federation(target, rpc, None) as federation:
            named = owners[0].key.owner, owners[0].key.root
            bound = holder_of(federation, *named).bound(*named).model_hash
    suspect = _Suspect(target, model, architecture, predict)
    found = findings(owners, bound, suspect.load(owners[0].key.shape, owners[0].key.classes))
    if as_json:
        return print(json.dumps({"owners": found}, indent=2))
    for owner in found:
        print(f"client {owner.pop('client')}: {Finding(**owner)}")
    return None


@app.command()
def claim(
    target: Target,
    owner: Annotated[int | None, typer.Option(metavar="CLIENT", help="In a run folder.")] = None,
    mark: MarkFile = None,
    model: ModelFile = None,
    architecture: Architecture = None,
    predict: Predictor = None,
    first: Annotated[int, typer.Option(min=0, help="The first trigger not yet made public.")] = 0,
    out: Annotated[Path, typer.Option(metavar="FILE")] = Path("claim.json"),
    publish: Annotated[
        Path | None,
        typer.Option(metavar="KEY", help="Also put it on the chain, paid by this key."),
    ] = None,
    rpc: Rpc = None,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Write a claim that anyone can check. It makes as few triggers public as it can."""
    from fl_chain.chain.watermarks import holder_of
    from fl_chain.simulation.watermarks import owners_in
    from fl_chain.watermark.claim import make_claim

    if out.exists():
        raise InputError(f"{out} exists: choose another --out")
    if not target.is_dir():
        key = _own_key(mark, passphrase_file).key
    elif publish:
        raise InputError("--publish is for a live federation: a run folder's chain is closed")
    elif owner in (keys := {int(owned.client): owned.key for owned in owners_in(target)[0]}):
        key = keys[owner]
    else:
        raise InputError(f"give --owner, one of the clients {', '.join(map(str, keys))}")
    suspect = _Suspect(target, model, architecture, predict).load(key.shape, key.classes)
    with _federation(target, rpc, None) as federation:
        made = make_claim(key, holder_of(federation, key.owner, key.root), suspect, first)
    out.write_text(made.dumps(), "utf-8")
    print(f"{out} reveals triggers {first} to {first + len(made.triggers) - 1} of {key.triggers}")
    if publish:
        party = open_party(target, publish, passphrase_file, rpc)
        made.publish(holder_of(party.contract, key.owner, key.root), party.identity)


@app.command()
def check(
    claims: Annotated[list[Path], typer.Argument(metavar="CLAIM.JSON...")],
    chain: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A run folder, or a federation's file.")
    ] = None,
    rpc: Rpc = None,
    contract: Contract = None,
    model: ModelFile = None,
    architecture: Architecture = None,
    predict: Predictor = None,
    trust_federation: Annotated[
        bool,
        typer.Option(
            "--trust-federation", help="Take its owner and edges to be honest, for old claims."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check claims with only the chain and the suspect. The earliest that holds wins."""
    from eth_utils.address import to_checksum_address

    from fl_chain.chain.watermarks import watermarks_of
    from fl_chain.watermark.claim import Claim, check_claim, deployment_of

    # The chain's folder may be the claimant's, so it has no say in how another suspect is run.
    suspect = _Suspect(None if model else chain, model, architecture, predict, is_own=False)
    ranked = list[tuple[tuple[float, int, int], dict[str, Any]]]()
    loaded = [Claim.load(path) for path in claims]
    with _federation(chain, rpc, contract) as federation:
        deployments = watermarks_of(federation)
        for path, one in zip(claims, loaded, strict=True):
            result: dict[str, Any] = {"claim": str(path), "mark": one.mark, "verified": False}
            place, registered_at = deployment_of(one, deployments), inf
            try:
                mark, finding = check_claim(one, deployments[place], suspect.load)
                registered_at = mark.registered_at
                time = f"{datetime.fromtimestamp(registered_at, UTC):%Y-%m-%d %H:%M:%S} UTC"
                owner = to_checksum_address(mark.owner)
                result |= {"owner": owner, "registered": time, **asdict(finding)}
                verdict = str(finding)
                if one.is_of_version_1 and not finding.verified:
                    verdict += _TOO_WEAK
                elif one.is_of_version_1 and not trust_federation:
                    result["verified"], verdict = False, _UNTRUSTED.format(finding.p_value)
                result["verdict"] = f"mark {mark.id} of {owner}, registered {time}: {verdict}"
            except FalseClaim as refusal:
                result["verdict"] = f"refused, as {refusal}"
            ranked.append(((registered_at, place, one.mark), result))
    # By time, as a contract of version 1 can still take marks after its successor has.
    results = [result for _, result in sorted(ranked, key=lambda pair: pair[0])]
    winner = next((result["claim"] for result in results if result["verified"]), None)
    if as_json:
        print(json.dumps({"claims": results, "earliest": winner}, indent=2))
    else:
        print(*(f"{result['claim']}: {result['verdict']}" for result in results), sep="\n")
        print(f"the earliest claim that holds is {winner}" if winner else "no claim holds")
    raise typer.Exit(winner is None)


@app.command()
def removal(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    model: ModelFile = None,
    assignments: Assignments = None,
    out: Out = None,
) -> None:
    """Prune, quantise, fine-tune and distil a run's model, and see which marks are left.

    --set changes the thief's train.* settings.
    """
    from fl_chain.config.loading import layers
    from fl_chain.experiments import charts
    from fl_chain.experiments.removal_study import removal_study

    rows, out = list(removal_study(folder, model, layers(None, assignments or []))), out or folder
    out.mkdir(parents=True, exist_ok=True)
    charts.write_csv(out / "removal.csv", [list(rows[0]), *(list(row.values()) for row in rows)])
    percent = {name: [100 * (row[key] or 0) for row in rows] for name, key in _PLOTTED.items()}
    charts.bars(out / "removal.png", "%, after each attempt", [r["attempt"] for r in rows], percent)
    body = (
        [row["attempt"], f"{task:.1f}", f"{marks:.0f}", f"{row['verified']} of {row['owners']}"]
        for row, task, marks in zip(rows, *percent.values(), strict=True)
    )
    print(
        charts.markdown(
            [["attempt", *(f"{name}, %" for name in _PLOTTED), "marks that verify"], *body]
        )
    )
    print(f"saved in {out}")


_PLOTTED = {"task accuracy": "accuracy", "trigger accuracy": "trigger_accuracy"}
