"""A key on the disk, readable by its owner alone. With a passphrase, its secret is a keystore."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fl_chain.errors import InputError
from fl_chain.files import write_durably
from fl_chain.protocol.parameters import Address
from fl_chain.watermark.key import Key

_FORMAT = 1


@dataclass(frozen=True)
class Owned:
    """`client` is the owner's id in its federation."""

    key: Key
    client: int


def save_key(path: Path, owned: Owned, passphrase: str | None = None) -> None:
    key, secret = owned.key, object()
    if passphrase is None:
        secret = key.secret.hex()
    else:
        from eth_account import Account  # slow to import

        secret = Account.encrypt(key.secret, passphrase, kdf="scrypt")
    document = {"format": _FORMAT, "client": owned.client, "owner": key.owner.hex()}
    document |= {"shape": key.shape, "classes": key.classes, "triggers": key.triggers}
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_durably(
        path,
        json.dumps({**document, "pattern": key.pattern, "secret": secret}).encode(),
        private=True,
    )


def load_key(path: Path, passphrase: Callable[[], str] = str) -> Owned:
    try:
        document = json.loads(path.read_text("utf-8-sig"))
        if document["format"] != _FORMAT:
            raise ValueError(f"its format is {document['format']}, so upgrade fl-chain")
        if isinstance(stored := document["secret"], str):
            secret = bytes.fromhex(stored)
        else:
            from eth_account import Account

            secret = bytes(Account.decrypt(stored, passphrase()))
        owner, shape = Address(bytes.fromhex(document["owner"])), tuple(document["shape"])
        classes, triggers, client = (document[name] for name in ("classes", "triggers", "client"))
        if not all(type(n) is int and 0 <= n < 2**32 for n in (classes, triggers, client, *shape)):
            raise ValueError("a number in it is not a count")
        if (len(owner), len(secret)) != (20, 32):
            raise ValueError("its owner or its secret has the wrong length")
        return Owned(Key(owner, shape, classes, triggers, document["pattern"], secret), client)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = "the passphrase is wrong" if "MAC mismatch" in str(error) else repr(error)
        raise InputError(f"cannot read {path} as a watermark key: {cause}") from None
