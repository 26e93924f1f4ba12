"""The work of a round that needs no secret. Anyone may do it, and every honest edge does."""

from collections.abc import Iterator

from fl_chain.chain.contract import Agreement, FederationContract
from fl_chain.chain.state import Status
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.measurements import pack_words, unpack_words
from fl_chain.sharing.field import Words
from fl_chain.sharing.shamir import find_agreement, lies_on


class Referee:
    """Each method sends at most one transaction, and says whether it did."""

    def __init__(self, identity: Identity, contract: FederationContract) -> None:
        self._identity, self._contract = identity, contract
        self._thresholds = contract.roster.thresholds

    def resolve(self, status: Status) -> bool:
        for agreement, _ in self._agreements(status):
            if agreement.chunk not in status.resolved:
                self._contract.resolve(self._identity, status.round, agreement)
                return True
        return False

    def filter(self, status: Status) -> bool:
        log = self._contract.log(status, "DistancesReconstructed", "FilterPaused")
        pauses = log.args("FilterPaused")
        state = pauses[-1]["state"] if pauses else b""
        self._contract.filter(self._identity, status.round, log.packed_measurements, state)
        return True

    def challenge(self, status: Status) -> bool:
        """Names an edge whose post is wrong."""
        for agreement, posts in self._agreements(status):
            for edge in posts.keys() - {*agreement.edges, *agreement.witnesses, *status.named}:
                if not lies_on(posts, agreement.edges, edge):
                    self._contract.challenge(self._identity, status.round, agreement, edge)
                    return True
        return False

    def _agreements(self, status: Status) -> Iterator[tuple[Agreement, dict[int, Words]]]:
        """For each chunk on which enough posts agree: those, and all posts."""
        degree, liars = 2 * self._thresholds.colluding, self._thresholds.faulty
        if len(status.posted) <= degree + liars:
            return
        posted = self._contract.log(status, "SharesPosted").posts
        size = self._contract.chunk_bytes
        for chunk, start in enumerate(range(0, max(map(len, posted.values()), default=0), size)):
            posts = {
                edge: unpack_words(post[start : start + size]) for edge, post in posted.items()
            }
            if agreed := find_agreement(posts, degree, liars):
                basis, witnesses = agreed[: degree + 1], agreed[degree + 1 :]
                shares = [pack_words(posts[edge]) for edge in basis]
                yield Agreement(chunk, basis, shares, witnesses), posts
