"""A sealed federation's invariants, on the walk of test_invariants.py with its own moves added."""

import pytest

from tests.contracts.table import ABORTED, COMMITTED, NO_MEMORY, SealedTable
from tests.contracts.test_invariants import LIAR, Walk, invariants

TABLE = SealedTable
FORGED = b"\x66" * 32
CHEAT, OUTLIER = 1, 2


def memory_after(number):
    return bytes([0x40 + number]) * 32


class SealedWalk(Walk):
    """Edge 4 also votes for verdicts of its own, and to reset the memory. A client cheats."""

    def __init__(self, table):
        table.measurements.validity[CHEAT, 1] = 1
        super().__init__(table)

    def record(self, _):
        return self.table.record(range(6) if self.rng.random() < 0.7 else [])

    def filter(self, edge):
        verdict = {"flagged": [OUTLIER], "memory": memory_after(self.table.number)}
        if edge != LIAR and self.rng.random() < 0.7:
            return self.table.judge(edge, **verdict)
        lies = [{"too_long": [0]}, {"flagged": [0]}, {"memory": FORGED}]
        lies += [{"weights": FORGED}, {"weights": bytes(32)}]
        return self.table.judge(LIAR, **verdict | lies[self.rng.integers(len(lies))])

    def open(self, edge):
        return self.table.vote_reset(LIAR) if edge > 2 else super().open(edge)


def sealed_invariants(before, after, events):
    """By name: whether each holds."""
    names, number = [event.name for event in events], after["number"]
    remembered = (after["memoryHash"], after["previousModel"])
    same_round = before["number"] == number

    def clients(name):
        return {event["client"] for event in events if event.name == name}

    return {
        "a commit advances the memory, and nothing else changes it": remembered
        == (
            (memory_after(number), bytes(before["modelHash"]))
            if "ModelCommitted" in names
            else (before["memoryHash"], before["previousModel"])
        ),
        "e edges fix no weights of their own": bytes(after["weightsHash"]) != FORGED,
        "e edges abort no round by their ballots": "VerdictFixed" not in names
        or after["phase"] != ABORTED,
        "a verdict takes e + 1 votes": not after["round"]["weighed"]
        or after["judged"].bit_count() > 1,
        "a verdict names all who voted against it": "VerdictFixed" not in names
        or after["judged"] & ~after["round"]["named"] & 1 << LIAR == 0,
        "a round starts without votes": same_round or after["judged"] == after["resetVotes"] == 0,
        "votes to reset come between rounds": not after["resetVotes"]
        or after["phase"] >= COMMITTED,
        "no honest client is rejected": clients("ClientRejected") <= {CHEAT},
        "only the verdict's clients are flagged": clients("ClientFlagged") <= {OUTLIER},
    }


@pytest.mark.parametrize("walk", range(2))
def test_no_sealed_walk_breaks_an_invariant(table, walk):
    table.open()
    walker, before = SealedWalk(table), table.status | table.sealed_status
    for _ in range(400):
        known = len(walker.events)
        walker.step()
        after, events = table.status | table.sealed_status, walker.events[known:]
        checked = invariants(before, after, events) | sealed_invariants(before, after, events)
        assert [name for name, holds in checked.items() if not holds] == []
        before = after
        if after["commits"] == 2:
            break
    assert before["memoryHash"] != NO_MEMORY
    assert {"EdgeNamed", "ClientRejected"} <= {event.name for event in walker.events}
