"""A key on the disk, readable by its owner alone. With a passphrase, its secret is a keystore."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fl_chain import keystore
from fl_chain.errors import InputError
from fl_chain.files import write_durably
from fl_chain.protocol.parameters import Address, ClientId
from fl_chain.watermark.key import Key
from fl_chain.watermark.version1 import Version1Key

_KINDS = {kind.FORMAT: kind for kind in (Key, Version1Key)}


@dataclass(frozen=True)
class OwnedKey:
    """A watermark key, and the id that its owner has in the federation."""

    key: Key
    client: ClientId


def save_key(path: Path, owned: OwnedKey, passphrase: str | None = None) -> None:
    key = owned.key
    secret = key.secret.hex() if passphrase is None else keystore.encrypt(key.secret, passphrase)
    document = {"format": key.FORMAT, "client": owned.client, "owner": key.owner.hex()}
    document |= {"shape": key.shape, "classes": key.classes, "triggers": key.triggers}
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_durably(
        path,
        json.dumps({**document, "pattern": key.pattern, "secret": secret}).encode(),
        private=True,
    )


def load_key(path: Path, passphrase: Callable[[], str] = str) -> OwnedKey:
    try:
        document = json.loads(path.read_text("utf-8-sig"))
        if document["format"] not in _KINDS:
            raise ValueError(f"its format is {document['format']}, so upgrade fl-chain")
        if isinstance(stored := document["secret"], str):
            secret = bytes.fromhex(stored)
        else:
            secret = keystore.decrypt(stored, passphrase())
        owner, shape = Address(bytes.fromhex(document["owner"])), tuple(document["shape"])
        classes, triggers, client = (document[name] for name in ("classes", "triggers", "client"))
        if not all(type(n) is int and 0 <= n < 2**32 for n in (classes, triggers, client, *shape)):
            raise ValueError("a number in it is not a count")
        if (len(owner), len(secret)) != (20, 32):
            raise ValueError("its owner or its secret has the wrong length")
        kind = _KINDS[document["format"]]
        return OwnedKey(kind(owner, shape, classes, triggers, document["pattern"], secret), client)
    except keystore.WrongPassphrase as error:
        raise InputError(f"cannot read {path} as a watermark key: {error}") from None
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        # Not its repr, which for a byte that is no text quotes the whole file.
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"cannot read {path} as a watermark key: {cause}") from None
