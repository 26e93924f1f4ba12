"""A deployed client's watermark."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from fl_chain.chain.state import Status
from fl_chain.chain.watermarks import Mark, holder_of
from fl_chain.config.settings import Settings
from fl_chain.deployment.keys import passphrase
from fl_chain.deployment.party import Party
from fl_chain.deployment.training import client_workload
from fl_chain.errors import InputError
from fl_chain.learning.learner import Learner
from fl_chain.protocol.model import Model
from fl_chain.training.protections import new_key
from fl_chain.watermark.key import Key
from fl_chain.watermark.key_file import OwnedKey, load_key, save_key
from fl_chain.watermark.outlook import outlook
from fl_chain.watermark.verification import verify
from fl_chain.watermark.version1 import Version1Key


def register_mark(party: Party, settings: Settings, has_own_data: bool, path: Path) -> Mark:
    """Makes a watermark key, saves it at `path`, and registers its mark on the chain.

    The key is saved first, and a saved one is reused, so this can be repeated.
    """
    party.join()
    if path.exists():
        key = own_key(party, path)
    else:
        client = party.client_id()
        workload = client_workload(settings, party.file.plan.declared_schema, client, has_own_data)
        key = new_key(workload, settings, party.identity.address)
        save_key(path, OwnedKey(key, client), passphrase(party.passphrase_file, path, new=True))
    watermarks = holder_of(party.contract, key.owner, key.root)
    if watermarks.lookup(key.owner, key.root) is None:
        if isinstance(key, Version1Key) and not watermarks.is_of_version_1:
            raise InputError(f"{path} is a key of version 1: name a new file, for a new key")
        watermarks.register(party.identity, party.client_id(), key.root, key.triggers, key.classes)
    return watermarks.find(key.owner, key.root)


def own_key(party: Party, path: Path) -> Key:
    """Loads a watermark key, and refuses another client's."""
    owned = load_key(path, lambda: passphrase(party.passphrase_file, path))
    if owned.client != party.client_id():
        raise InputError(f"{path} is the watermark key of another client, {owned.client}")
    return owned.key


def bound_hash(party: Party, key: Key) -> Callable[[], bytes | None]:
    """A function that gives the model hash that fixes the key's labels, or None before there is
    one. It asks the chain on each call, as a reorganisation may change it."""
    watermarks = holder_of(party.contract, key.owner, key.root)
    mark = watermarks.find(key.owner, key.root)
    return lambda: binding.model_hash if (binding := watermarks.binding(mark)) else None


def news_of_mark(party: Party, key: Key, learner: Learner, model: Model, status: Status) -> str:
    """Says how the key's mark stands in `model`, which is the one that `status` names."""
    watermarks = holder_of(party.contract, key.owner, key.root)
    if (binding := watermarks.binding(watermarks.find(key.owner, key.root))) is None:
        return "the mark waits for the next model, which fixes its labels"
    found = verify(partial(learner.outputs, learner.load(model)), key, binding.model_hash)
    # Rounds that were aborted since then count as marked, which only makes the estimate longer.
    first = max(status.commits - (status.round - 1 - binding.round), 1) + 1
    return f"the mark, at p = {found.p_value:.0e}, {outlook(found.p_value, first, status.commits)}"
