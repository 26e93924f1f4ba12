"""The work of a round that needs no secret. Anyone may do it, and every honest edge does."""

from collections.abc import Iterator

from fl_chain.chain.contract import Agreement, FederationContract
from fl_chain.chain.state import Status
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.measurements import chunk_bytes, pack_words, unpack_words
from fl_chain.sharing.field import Words
from fl_chain.sharing.shamir import find_agreement, lies_on


class Referee:
    def __init__(self, identity: Identity, contract: FederationContract) -> None:
        self._identity, self._contract = identity, contract

    def next_agreement(self, status: Status) -> Agreement | None:
        """On a chunk that is not resolved yet."""
        return next(
            (a for a, _ in self._agreements(status) if a.chunk not in status.resolved), None
        )

    def filter(self, status: Status) -> bool:
        log = self._contract.log(
            status, "ManifestRecorded", "DistancesReconstructed", "FilterPaused"
        )
        pauses = log.args("FilterPaused")
        state = pauses[-1]["state"] if pauses else b""
        self._contract.filter(self._identity, status.round, log, state)
        return True

    def find_liar(self, status: Status) -> tuple[Agreement, int] | None:
        """An edge whose post is wrong and who is not named yet, and the proof of it."""
        for agreement, posts in self._agreements(status):
            for edge in posts.keys() - {*agreement.edges, *agreement.witnesses, *status.named}:
                if not lies_on(posts, agreement.edges, edge):
                    return agreement, edge
        return None

    def _agreements(self, status: Status) -> Iterator[tuple[Agreement, dict[int, Words]]]:
        """For each chunk on which enough posts agree: those, and all posts."""
        degree, liars = 2 * status.roster.thresholds.colluding, status.roster.thresholds.faulty
        if len(status.posted) <= degree + liars:
            return
        posted = self._contract.log(status, "SharesPosted").posts
        size = chunk_bytes(status.roster.thresholds.colluding)
        for chunk, start in enumerate(range(0, max(map(len, posted.values()), default=0), size)):
            posts = {
                edge: unpack_words(post[start : start + size]) for edge, post in posted.items()
            }
            if agreed := find_agreement(posts, degree, liars):
                basis, witnesses = agreed[: degree + 1], agreed[degree + 1 :]
                shares = [pack_words(posts[edge]) for edge in basis]
                yield Agreement(chunk, basis, shares, witnesses), posts
