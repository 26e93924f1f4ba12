"""Step 5, first half: finds the edges' posts that agree, and with them the true measurements."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fl_chain.protocol.measurements import pack_words, unpack_words
from fl_chain.protocol.parameters import Thresholds
from fl_chain.sharing.field import Words
from fl_chain.sharing.shamir import find_agreement, interpolate, lies_on


def chunk_bytes(colluding: int) -> int:
    """A post is hashed and resolved in chunks, so that 2t + 1 of them fit a transaction."""
    return 128_000 // (2 * colluding + 1) // 32 * 32


@dataclass(frozen=True)
class Agreement:
    """One chunk on which enough posts agree: 2t + 1 `edges` fix its polynomials, and e `witnesses`
    lie on them. `posts` holds every edge's words of that chunk, right or wrong."""

    chunk: int
    edges: Sequence[int]
    witnesses: Sequence[int]
    posts: Mapping[int, Words] = field(repr=False)

    @property
    def shares(self) -> list[bytes]:
        """What `edges` posted, as the contract takes it."""
        return [pack_words(self.posts[edge]) for edge in self.edges]

    def measurements(self) -> bytes:
        """This chunk of the packed measurements."""
        return pack_words(interpolate({edge: self.posts[edge] for edge in self.edges}))

    def liars(self) -> set[int]:
        """The edges whose posts are wrong in this chunk."""
        others = self.posts.keys() - {*self.edges, *self.witnesses}
        return {edge for edge in others if not lies_on(self.posts, self.edges, edge)}


def agreements(posts: Mapping[int, bytes], thresholds: Thresholds) -> Iterator[Agreement]:
    """An agreement for each chunk that has one yet, in order. `posts` go by edge."""
    degree, size = 2 * thresholds.colluding, chunk_bytes(thresholds.colluding)
    for chunk, start in enumerate(range(0, max(map(len, posts.values()), default=0), size)):
        words = {edge: unpack_words(post[start : start + size]) for edge, post in posts.items()}
        if agreed := find_agreement(words, degree, thresholds.faulty):
            yield Agreement(chunk, agreed[: degree + 1], agreed[degree + 1 :], words)
