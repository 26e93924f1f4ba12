"""Encrypts and decrypts a secret as an Ethereum keystore (Web3 Secret Storage, version 3)."""

import re
from collections.abc import Mapping
from typing import Any

from fl_chain.errors import InputError


class WrongPassphrase(InputError):
    """The keystore is well formed, and the passphrase does not open it."""


def encrypt(secret: bytes, passphrase: str) -> Mapping[str, Any]:
    from eth_account import Account  # slow to import

    return Account.encrypt(secret, passphrase, kdf="scrypt")


def decrypt(keystore: Any, passphrase: str) -> bytes:
    """Raises `WrongPassphrase`, or a plain `ValueError` for anything that is not a keystore."""
    from eth_account import Account

    try:
        return bytes(Account.decrypt(keystore, passphrase))
    except Exception as error:  # the library checks nothing, and fails in any way
        # It has no error of its own for a wrong passphrase, so rule out a damaged file.
        if isinstance(error, ValueError) and _is_well_formed(keystore):
            raise WrongPassphrase("the passphrase is wrong") from None
        raise ValueError("it is not an Ethereum keystore") from None


def _is_well_formed(keystore: Any) -> bool:
    match keystore:
        case {"version": 3, "crypto": crypto} | {"version": 3, "Crypto": crypto}:
            pass
        case _:
            return False
    match crypto:
        case {
            "kdf": "scrypt" | "pbkdf2",
            "kdfparams": {"salt": salt},
            "ciphertext": ciphertext,
            "mac": mac,
        }:
            texts = map(str, (salt, ciphertext, mac))
            return all(re.fullmatch("(0x)?([0-9a-fA-F]{2})+", text) for text in texts)
    return False
