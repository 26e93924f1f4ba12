"""A party's key, in an encrypted Ethereum keystore (Web3 Secret Storage, version 3)."""

import getpass
import json
import logging
import os
import sys
from pathlib import Path

from fl_chain import keystore
from fl_chain.errors import InputError
from fl_chain.files import write_durably
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import Address

logger = logging.getLogger(__name__)

PASSPHRASE_VARIABLE = "FL_CHAIN_PASSPHRASE"
_GUESSABLE = 2**128


def passphrase(file: Path | None, key: Path, *, new: bool = False) -> str:
    """Reads a key's passphrase from a file, the environment or the terminal. It is never an
    argument, as other users can see those. A `new` one must not be empty."""
    if file:
        text = file.read_text("utf-8-sig").rstrip("\r\n")
    elif PASSPHRASE_VARIABLE in os.environ:
        text = os.environ[PASSPHRASE_VARIABLE]
    elif sys.stdin.isatty():
        text = getpass.getpass(f"Passphrase of {key}: ")
        if new and getpass.getpass("Again: ") != text:
            raise InputError("the two passphrases differ")
    else:
        raise InputError(
            f"{key} needs a passphrase: give --passphrase-file or {PASSPHRASE_VARIABLE}"
        )
    if new and not text:
        raise InputError("the passphrase is empty, and would protect nothing")
    return text


def create_key(path: Path, passphrase_file: Path | None) -> Identity:
    """Makes a new key and saves it, encrypted. It never overwrites a file."""
    if path.exists():
        raise InputError(f"{path} exists, and a key is never overwritten: choose another name")
    identity, secret = Identity(), passphrase(passphrase_file, path, new=True)
    stored = keystore.encrypt(identity.signing_secret, secret)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_durably(path, json.dumps(stored).encode(), private=True)
    return identity


def load_key(path: Path, passphrase_file: Path | None) -> Identity:
    """Decrypts a keystore, and warns if other users can read the file."""
    try:
        stored = json.loads(path.read_text("utf-8-sig"))
        identity = Identity(keystore.decrypt(stored, passphrase(passphrase_file, path)))
    except keystore.WrongPassphrase:
        raise InputError(f"the passphrase of {path} is wrong") from None
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise InputError(
            f"{path} is not an Ethereum keystore: `fl-chain keygen` makes one"
        ) from None
    if os.name == "posix" and path.stat().st_mode & 0o077:
        logger.warning("others can read %s, and guess at its passphrase: chmod 600 it", path)
    return identity


def development_accounts() -> set[Address]:
    """The accounts whose keys are printed in the documentation of Ethereum's tools."""
    lines = Path(__file__).with_name("development_accounts.txt").read_text("ascii").splitlines()
    return {Address(bytes.fromhex(line[2:])) for line in lines if line.startswith("0x")}


def is_guessable(identity: Identity) -> bool:
    """Whether a key looks made up: a small number, or one with few distinct bytes."""
    secret = identity.signing_secret
    return int.from_bytes(secret, "big") < _GUESSABLE or len(set(secret)) < 8
