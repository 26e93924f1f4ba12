"""Where a node keeps what must outlive a restart: on disk, or in memory for a simulation."""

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
# These two folders are in a sealed simulation's secrets too.
VIEWING, MEMORY = "viewing", "memory"
TALLIES = "tallies"


class Store(Protocol[Item]):
    """Items of one kind, each under a round's number and a name."""

    def put(self, key: Key, item: Item) -> Item:
        """Stores an item durably, and gives it back as stored, so the original can be freed."""

    def get(self, key: Key) -> Item: ...

    def list_keys(self) -> list[Key]:
        """All keys, the oldest round's first."""

    def delete(self, key: Key) -> None: ...


class MemoryStore(Generic[Item]):
    """A `Store` that lasts only as long as the process."""

    def __init__(self) -> None:
        self._items: dict[Key, Item] = {}

    def put(self, key: Key, item: Item) -> Item:
        self._items[key] = item
        return item

    def get(self, key: Key) -> Item:
        return self._items[key]

    def list_keys(self) -> list[Key]:
        return sorted(self._items)

    def delete(self, key: Key) -> None:
        del self._items[key]


@dataclass(frozen=True)
class DiskStore(Generic[Item]):
    """Keeps each item in a file named ROUND-NAME, which only its owner can read."""

    folder: Path
    encode: Callable[[Item], Sequence[Blob]]
    decode: Callable[[Blob], Item]

    def __post_init__(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for draft in self.folder.glob(".*.draft"):
            draft.unlink()

    def put(self, key: Key, item: Item) -> Item:
        write_durably(self._path(key), *self.encode(item), private=True)
        return self.get(key)

    def get(self, key: Key) -> Item:
        return self.decode(FileBlob(self._path(key)))

    def list_keys(self) -> list[Key]:
        parts = (path.name.partition("-") for path in self.folder.iterdir())
        return sorted((int(number), name) for number, _, name in parts if number.isdecimal())

    def delete(self, key: Key) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: Key) -> Path:
        return self.folder / f"{key[0]}-{key[1]}"


def delete_before(store: Store[Item], number: int) -> None:
    """Deletes the items of all rounds before this one."""
    for key in store.list_keys():
        if key[0] < number:
            store.delete(key)


def blobs_on_disk(folder: Path) -> Store[Blob]:
    return DiskStore[Blob](folder, lambda blob: [blob], lambda blob: blob)


def uploads_on_disk(folder: Path) -> Store[Upload]:
    return DiskStore[Upload](
        folder / "uploads", lambda upload: [upload.head(), upload.masked_vector], Upload.decode
    )


@dataclass(frozen=True)
class UploadStorage:
    """The stores that an edge has for rounds, and again for tallies. `uploads` hold their seeds
    only in boxes. The others belong to `Journal` and `SealingKeys`."""

    uploads: Store[Upload] = field(default_factory=MemoryStore)
    journal: Store[Blob] = field(default_factory=MemoryStore)
    sealing_keys: Store[Blob] = field(default_factory=MemoryStore)


@dataclass(frozen=True)
class TallyStorage(UploadStorage):
    """`totals` are the opened sums of the schema's questions, named by their hash."""

    totals: Store[Blob] = field(default_factory=MemoryStore)


@dataclass(frozen=True)
class Storage(UploadStorage):
    """An edge's stores. `models` and `bases` are named by their hash. `viewing_keys` and `memories`
    belong to `ViewingKeys` and `Memories`."""

    models: Store[Blob] = field(default_factory=MemoryStore)
    viewing_keys: Store[Blob] = field(default_factory=MemoryStore)
    memories: Store[Blob] = field(default_factory=MemoryStore)
    bases: Store[Blob] = field(default_factory=MemoryStore)
    tallies: TallyStorage = field(default_factory=TallyStorage)

    @classmethod
    def on_disk(cls, folder: Path) -> "Storage":
        totals = blobs_on_disk(folder / TALLIES)
        return cls(
            *_upload_stores(folder),
            models=blobs_on_disk(folder / "models"),
            viewing_keys=blobs_on_disk(folder / VIEWING),
            memories=blobs_on_disk(folder / MEMORY),
            bases=blobs_on_disk(folder / "bases"),
            tallies=TallyStorage(*_upload_stores(folder / TALLIES), totals),
        )


def _upload_stores(folder: Path) -> tuple[Store[Upload], Store[Blob], Store[Blob]]:
    return (
        uploads_on_disk(folder),
        blobs_on_disk(folder / "claims"),
        blobs_on_disk(folder / "sealing"),
    )
