"""The watermarks of a simulated run. Their keys are the run's own, and sit beside its model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_chain.chain import development
from fl_chain.chain.watermarks import WatermarksContract
from fl_chain.errors import InputError
from fl_chain.protocol.parameters import Address, ClientId
from fl_chain.runs import SECRETS, read_summary
from fl_chain.simulation.federation import LocalFederation
from fl_chain.simulation.records import RoundRecord
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.training.protections import new_key
from fl_chain.training.workload import Workload
from fl_chain.watermark.key_file import OwnedKey, load_key, save_key
from fl_chain.watermark.outlook import outlook
from fl_chain.watermark.verification import Predict, findings


def enrol_owners(
    clients: Sequence[ClientId],
    workload: Workload,
    settings: SimulationSettings,
    federation: LocalFederation | None,
    folder: Path | None,
) -> list[OwnedKey]:
    """Makes or reloads each mark owner's key, and in a private run registers its mark.

    Call it before the first round, so that the labels follow from the model that this round
    commits.
    """
    owners = []
    for client in clients:
        identity = federation and federation.parties.clients[client]
        account = identity.address if identity else Address(bytes(20))
        path = folder and folder / SECRETS / f"watermark-{client}.json"
        owned = load_key(path) if path and path.exists() else None
        if owned is None or owned.key.owner != account:  # a run that was killed before it began
            owned = OwnedKey(new_key(workload, settings, account), client)
            if path:
                save_key(path, owned)
        if federation and identity and federation.contract.status().round == 0:
            watermarks, key = WatermarksContract(federation.contract), owned.key
            if watermarks.lookup(account, key.root) is None:
                development.fund(federation.node, account)
                watermarks.register(identity, client, key.root, key.triggers, key.classes)
        owners.append(owned)
    return owners


def news_of_marks(record: RoundRecord, rounds: int) -> str | None:
    """A line on the weakest mark, after rounds 5, 10, 20, 40 and so on, and after the last."""
    fifths, rest = divmod(record.round, 5)
    is_due = record.round == rounds or (rest == 0 and fifths.bit_count() == 1)
    if record.mark_p_value is None or not is_due:
        return None
    return f"the weakest mark {outlook(record.mark_p_value, 2, record.round)}"


def owners_in(folder: Path) -> tuple[list[OwnedKey], bytes]:
    """A run folder's watermark keys, and the model hash that their labels follow from."""
    owners = sorted(
        map(load_key, (folder / SECRETS).glob("watermark-*.json")), key=lambda o: o.client
    )
    rounds = (read_summary(folder) or {}).get("rounds")
    if not owners or not rounds:
        raise InputError(f"{folder} has no watermark keys, or no round yet: set watermark.owners")
    return owners, bytes.fromhex(rounds[0]["model_hash"])


def verify_watermarks(folder: str | Path, predict: Predict) -> list[dict[str, Any]]:
    """Tests a suspect for each mark of a run. Returns, for each mark owner, `client`, `hits`,
    `triggers`, `p_value` and `verified`."""
    return findings(*owners_in(Path(folder)), predict)
