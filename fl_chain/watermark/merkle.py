"""The Merkle tree that commits to a mark's triggers, as `Watermarks.sol` checks it. Its depth is
fixed and its pairs are ordered, so a root allows one leaf at each place."""

from collections.abc import Iterator, Sequence

from eth_hash.auto import keccak

DEPTH = 10


def levels_of(leaves: Sequence[bytes]) -> list[list[bytes]]:
    """Builds the tree, from its leaves up to its root. A lone last node is paired with zeros."""
    levels = [list(leaves)]
    for _ in range(DEPTH):
        levels[-1] += [bytes(32)] * (len(levels[-1]) % 2)
        levels.append(_parents(levels[-1]))
    return levels


def proof_of(levels: Sequence[Sequence[bytes]], first: int, count: int) -> list[bytes]:
    """Returns the nodes that lead from `count` consecutive leaves to the root."""
    sides = zip(levels, _neighbours(first, count), strict=False)
    return [level[place] for level, (left, right) in sides for place in (*left, *right)]


def root_from(leaves: Sequence[bytes], first: int, proof: Sequence[bytes]) -> bytes | None:
    """Returns the root that consecutive leaves and their proof give, or None if it does not fit."""
    sides = list(_neighbours(first, len(leaves)))
    inside = 0 <= first < first + len(leaves) <= 2**DEPTH
    if not inside or len(proof) != sum(len(left + right) for left, right in sides):
        return None
    nodes, given = list(leaves), iter(proof)
    for left, right in sides:
        nodes = _parents([*(next(given) for _ in left), *nodes, *(next(given) for _ in right)])
    return nodes[0]


def _neighbours(first: int, count: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yields, for each level, the place on either side that completes a pair, if one is lacking."""
    for level in range(DEPTH):
        low, high = first >> level, first + count - 1 >> level
        yield [low - 1] if low % 2 else [], [] if high % 2 else [high + 1]


def _parents(nodes: Sequence[bytes]) -> list[bytes]:
    return [keccak(left + right) for left, right in zip(nodes[::2], nodes[1::2], strict=True)]
