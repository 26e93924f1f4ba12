"""Reads the sealing keys that edges announce, a fresh one for each round and each tally.

An RPC node can show any event, and would read every update sealed to keys of its own. So the last
two words of an announcement are the edge's signature on the others.
"""

from collections.abc import Sequence

from fl_chain.chain.abi import Struct
from fl_chain.chain.deployed import Deployed
from fl_chain.chain.node import to_hex
from fl_chain.protocol import boxes
from fl_chain.protocol.identity import Identity, hash_words, sealing_keys_digest, signed_by
from fl_chain.protocol.parameters import Address, Seating


def signed_keys(
    edge: Identity, seating: Seating, first_round: int, keys: Sequence[bytes]
) -> list[bytes]:
    """The words that announce these keys, one for each round from `first_round` on."""
    signature = edge.sign(sealing_keys_digest(seating, first_round, keys))
    return [*keys, signature[:32], signature[32:]]


class KeyAnnouncements(Deployed):
    """Typed bindings of `KeyAnnouncements.sol`, which the roster and the tallies both are."""

    def announcements(self, edges: Sequence[Address]) -> list[Struct]:
        """Where each edge's latest sealing keys are: `Announcement`."""
        return list(self._call("announcements", edges))

    def announce(self, edge: Identity, first_round: int, keys: Sequence[bytes]) -> None:
        """Publishes an edge's sealing keys, one for each round from `first_round` on."""
        self._transact(edge, "announce", first_round, keys)


class AnnouncedKeys:
    """Finds each edge's key for a round. The keys are in events, whose hash `contract` holds."""

    def __init__(self, contract: KeyAnnouncements) -> None:
        self.contract = contract
        self._by_edge: dict[Address, tuple[bytes, int, Sequence[bytes]]] = {}
        self._last: tuple[Seating, int, list[bytes | None]] | None = None

    def of_round(self, seating: Seating, number: int) -> list[bytes | None]:
        """The key to seal each edge's box to; None where the edge announced no valid one.

        An edge's long-term key never stands in for it, as a box sealed to that could be opened by
        whoever gets the key, however much later. Only version 1 has no others.
        """
        if self._last and self._last[0] is seating and self._last[1] == number:
            return self._last[2]
        if seating.kind.version == 1:
            found: list[bytes | None] = [edge.sealing_key for edge in seating.edges]
        else:
            accounts = [edge.account for edge in seating.edges]
            found = [keys.get(number) for keys in self.announced_by(seating, accounts)]
        valid = [key if key and boxes.is_valid(key) else None for key in found]
        if all(valid):  # a simulation's clients all ask in turn
            self._last = seating, number, valid
        return valid

    def announced_by(self, seating: Seating, edges: Sequence[Address]) -> list[dict[int, bytes]]:
        """Each edge's present keys, by round. `seating` may be any of the federation's."""
        pairs = zip(edges, self.contract.announcements(edges), strict=True)
        return [self._keys(seating, edge, announcement) for edge, announcement in pairs]

    def _keys(self, seating: Seating, edge: Address, announcement: Struct) -> dict[int, bytes]:
        block, wanted = announcement["blockNumber"], announcement["hash"]
        if any(wanted) and self._by_edge.get(edge, (b"",))[0] != wanted:
            contract = self.contract
            topics = [
                to_hex(contract.artifact.topic("KeysAnnounced")),
                to_hex(edge.rjust(32, b"\0")),
            ]
            for log in contract.node.logs([contract.address], topics, block, block):
                args = contract.artifact.decode_log(log).args
                first, words = args["firstRound"], args["keys"]
                if hash_words(first, *words).startswith(wanted):
                    keys, signature = words[:-2], b"".join(words[-2:])
                    signed = signed_by(edge, sealing_keys_digest(seating, first, keys), signature)
                    self._by_edge[edge] = wanted, first, keys if signed else ()
                    break
        found, first, keys = self._by_edge.get(edge, (b"", 0, ()))
        return dict(enumerate(keys, first)) if found == wanted else {}
