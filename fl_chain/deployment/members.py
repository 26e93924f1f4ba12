"""The parts of a federation's file that a simulation lacks: its chain, deadlines and members."""

import re
from typing import Annotated, Any, Final, Literal, Self
from urllib.parse import urlsplit

from eth_utils.address import is_checksum_address, is_hex_address, to_checksum_address
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fl_chain.deployment.columns import Columns
from fl_chain.network import tls
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import MAX_SIZE, Address, Deadlines

FORMAT: Final = 2
ROLES = ("edge", "client", "auditor")
_DEFAULT_VIEWING_SECONDS = 365 * 86_400
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(
    r"(\d+(?:\.\d+)?) *(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?)?|d(?:ays?)?)?"
)


def _seconds(value: object) -> int:
    if not (match := _DURATION.fullmatch(str(value).strip().lower())):
        raise ValueError("it should be a time such as 30s, 10m or 2h")
    return round(float(match[1]) * _UNITS[(match[2] or "s")[0]])


def as_account(value: object) -> bytes:
    """Parses an Ethereum address. One in mixed case must pass its checksum."""
    text = value.strip() if isinstance(value, str) else ""
    if not is_hex_address(text):
        raise ValueError('it should be an address in quotes, as "0x" and 40 digits')
    if text[2:] not in (text[2:].lower(), text[2:].upper()) and not is_checksum_address(text):
        raise ValueError("its checksum fails, so a digit is mistyped")
    return bytes.fromhex(text[-40:])


def _word(value: object) -> bytes:
    if not re.fullmatch("(0x)?[0-9a-f]{64}", text := str(value).strip().lower()):
        raise ValueError("it should be 64 hexadecimal digits in quotes")
    return bytes.fromhex(text[-64:])


def checked_url(url: str) -> str:
    """Checks an edge's URL. Plain HTTP is allowed only on loopback."""
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it should look like https://edge.example.org:8443")
    if parts.scheme == "http" and not tls.is_loopback(parts.hostname):
        raise ValueError("plain HTTP is only for loopback, so use https")
    return url.strip()


Account = Annotated[Address, BeforeValidator(as_account)]
Word = Annotated[bytes, BeforeValidator(_word)]
Seconds = Annotated[int, BeforeValidator(_seconds), Field(ge=1, lt=2**32)]
Name = Annotated[str, Field(pattern=r"^[^\p{C}]{1,64}$")]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)


class ChainEntry(_Table):
    """The `[chain]` table. `deploy` fills in `id`, `contract` and `code`, which has the hash of
    each contract's code."""

    rpc: str
    id: int | None = None
    contract: Account | None = None
    code: dict[str, Word] = {}


class DeadlinesEntry(_Table):
    upload: Seconds = Deadlines.upload
    relay: Seconds = Deadlines.relay
    resolve: Seconds = Deadlines.resolve


class ClientEntry(_Table):
    name: Name
    account: Account
    size: int = Field(default=1, ge=1, le=MAX_SIZE)


class AuditorEntry(_Table):
    """An `[[auditor]]` table: a party that may see sealed rounds as the edges do."""

    name: Name
    account: Account


class EdgeEntry(_Table):
    """An `[[edge]]` table. `certificate` is the SHA-256 of its TLS certificate, if that is
    pinned."""

    name: Name
    account: Account
    sealing_key: Word
    url: Annotated[str, AfterValidator(checked_url)]
    certificate: Word | None = None


class Card(_Table):
    """What `keygen` prints for the owner."""

    edge: list[EdgeEntry] = []
    client: list[ClientEntry] = []
    auditor: list[AuditorEntry] = []

    @property
    def members(self) -> list[EdgeEntry | ClientEntry | AuditorEntry]:
        return [*self.edge, *self.client, *self.auditor]


class Plan(Card):
    """The tables of a federation's file that are not training settings.

    `viewing` is how long edges keep a sealed round's viewing key. `first_model` is the hash of a
    first model that clients cannot make themselves, and `trusted_model` that of a model which
    edges committed that this party does not know. `columns` stand in for the schema until
    the sites have agreed on it.
    """

    format: Literal[1, 2] = FORMAT
    viewing: Seconds = _DEFAULT_VIEWING_SECONDS
    first_model: Word | None = None
    trusted_model: Word | None = None
    chain: ChainEntry
    deadlines: DeadlinesEntry = DeadlinesEntry()
    declared_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    columns: Columns | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.columns and self.declared_schema:
            raise ValueError("it has both [columns] and a schema, so remove one")
        return self


def card_of(
    identity: Identity, name: str, url: str | None, auditor: bool = False, size: int | None = None
) -> dict[str, Any]:
    """A party's card: an edge's if it has a `url`, and otherwise a client's or an auditor's."""
    entry: dict[str, Any] = {"name": name, "account": to_checksum_address(identity.address)}
    if url is None:
        return {"auditor" if auditor else "client": [entry | ({"size": size} if size else {})]}
    entry |= {"sealing_key": identity.edge_keys.sealing_key.hex(), "url": url}
    if url.startswith("https"):
        entry["certificate"] = tls.fingerprint(identity).hex()
    return {"edge": [entry]}
