"""What a node must remember: in memory for a simulation, and on the disk for a deployment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from fl_chain.files import FileBlob, write_durably
from fl_chain.protocol.messages import Upload
from fl_chain.sharing.blobs import Blob

Item = TypeVar("Item")
# A round's number, and a name within it.
Key = tuple[int, str]


class Shelf(Protocol[Item]):
    def keep(self, key: Key, item: Item) -> Item:
        """Gives the item as it is now kept. On the disk, it is flushed before this returns."""

    def get(self, key: Key) -> Item: ...

    def listed(self) -> list[Key]:
        """Oldest first."""

    def drop(self, key: Key) -> None: ...


class MemoryShelf(Generic[Item]):
    def __init__(self) -> None:
        self._items: dict[Key, Item] = {}

    def keep(self, key: Key, item: Item) -> Item:
        self._items[key] = item
        return item

    def get(self, key: Key) -> Item:
        return self._items[key]

    def listed(self) -> list[Key]:
        return sorted(self._items)

    def drop(self, key: Key) -> None:
        del self._items[key]


@dataclass(frozen=True)
class DiskShelf(Generic[Item]):
    """A private file for each item, named ROUND-NAME."""

    folder: Path
    encode: Callable[[Item], Sequence[Blob]]
    decode: Callable[[Blob], Item]

    def __post_init__(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for draft in self.folder.glob(".*.draft"):
            draft.unlink()

    def keep(self, key: Key, item: Item) -> Item:
        write_durably(self._path(key), *self.encode(item), private=True)
        return self.get(key)

    def get(self, key: Key) -> Item:
        return self.decode(FileBlob(self._path(key)))

    def listed(self) -> list[Key]:
        parts = (path.name.partition("-") for path in self.folder.iterdir())
        return sorted((int(number), name) for number, _, name in parts if number.isdecimal())

    def drop(self, key: Key) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: Key) -> Path:
        return self.folder / f"{key[0]}-{key[1]}"


def uploads_on_disk(folder: Path) -> Shelf[Upload]:
    return DiskShelf[Upload](
        folder / "uploads", lambda upload: [upload.head(), upload.masked_vector], Upload.decode
    )


@dataclass(frozen=True)
class Memory:
    """`uploads` hold seeds only sealed. `models` go by their hash; `claims` are a `Journal`'s."""

    uploads: Shelf[Upload] = field(default_factory=MemoryShelf)
    models: Shelf[Blob] = field(default_factory=MemoryShelf)
    claims: Shelf[Blob] = field(default_factory=MemoryShelf)

    @classmethod
    def on_disk(cls, folder: Path) -> "Memory":
        models, claims = (
            DiskShelf[Blob](folder / name, lambda blob: [blob], lambda blob: blob)
            for name in ("models", "claims")
        )
        return cls(uploads_on_disk(folder), models, claims)
