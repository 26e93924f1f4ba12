"""The contracts' invariants, after every step of a seeded walk of right, late and hostile calls."""

from contextlib import suppress

import pytest

from tests import plain
from tests.contracts.table import (
    ABORTED,
    COMMITTED,
    OPENING,
    RELAY,
    RESOLVE,
    RESOLVING,
    UPLOAD,
    Reverted,
    amendment,
    skip,
)

LIAR = 4


class Walk:
    """Edge 4 posts wrong shares, and votes for a model of its own."""

    def __init__(self, table):
        self.table, self.rng = table, table.rng
        self.events = []
        table.deal()

    def step(self):
        table, rng = self.table, self.rng
        edge, phase = int(rng.integers(5)), table.contract.phase()
        fitting = {
            1: "record",
            2: "attest",
            3: rng.choice(["post", "post", "resolve"]),
            4: "filter",
            5: "vote",
        }
        anything = ["open", "record", "attest", "post", "resolve", "filter", "vote"]
        anything += ["advance", "challenge", "stale", "wait", "amend"]
        move = fitting.get(phase, "open") if rng.random() < 0.75 else rng.choice(anything)
        with suppress(Reverted):
            if transaction := getattr(self, move)(edge):
                self.events += transaction.events

    def open(self, _):
        try:
            return self.table.open()
        except Reverted:
            self.table.number -= 1
            raise

    def record(self, _):
        return self.table.record(self.rng.permutation(6)[: self.rng.integers(3, 7)].tolist())

    def attest(self, edge):
        return self.table.attest(edge, [] if edge == LIAR else None)

    def post(self, edge):
        return self.table.post(edge, self.table.shares[0] if edge == LIAR else None)

    def resolve(self, edge):
        order = self.rng.permutation(4 + (edge == LIAR)).tolist()
        return self.table.resolve(order[:3], order[3:4])

    def filter(self, _):
        return self.table.filter()

    def vote(self, edge):
        model = 0x66 if edge == LIAR else 0x80 + self.table.number
        return self.table.vote(edge, bytes([model]) * 32)

    def advance(self, _):
        return self.table.contract.advance(self.table.number, self.table.anyone)

    def challenge(self, edge):
        table = self.table
        return table.contract.challenge(table.number, table.agreement(), edge, table.anyone)

    def stale(self, _):
        return self.table.contract.reportStaleOpening(
            self.table.number, b"\x66" * 32, self.table.by(LIAR)
        )

    def wait(self, edge):
        skip([RELAY, RELAY, UPLOAD, UPLOAD + 2 * RELAY, RESOLVE][edge] + 1)

    def amend(self, edge):
        change = amendment(self.table.edges, [(0, self.table.clients[0].address, edge + 1)])
        return self.table.roster.amend(change, {"from": self.table.owner})


def invariants(before, after, events):
    """By name: whether each holds."""
    old, new = before["round"], after["round"]
    same_round, names = before["number"] == after["number"], [event.name for event in events]
    fixed = same_round and old["weighed"]
    weights = [list(event["weights"]) for event in events if event.name == "WeightsFixed"]
    return {
        "a round only moves forward": not same_round or after["phase"] >= before["phase"],
        "a round opens only after the last has ended": same_round
        or before["phase"] in (0, COMMITTED, ABORTED),
        "a round keeps its seating": not same_round
        or (before["seats"], old["seating"]) == (after["seats"], new["seating"]),
        "the cohort is recorded": new["cohort"] & ~new["recorded"] == 0,
        "a seal is final": not same_round
        or before["phase"] < RESOLVING
        or before["seal"] == after["seal"],
        "weights are fixed once": not fixed or before["weightsHash"] == after["weightsHash"],
        "weights meet the crowd floor": all(plain.meets_floor(each, 1) for each in weights),
        "e edges cannot abort a round with weights": not fixed
        or after["phase"] in (OPENING, COMMITTED),
        "only a commit changes the model": (before["modelHash"] != after["modelHash"])
        == ("ModelCommitted" in names),
        "commits are counted": after["commits"] - before["commits"]
        == names.count("ModelCommitted"),
        "e edges commit no model of their own": bytes(after["modelHash"]) != b"\x66" * 32,
        "no honest edge is named": new["named"] in (0, 1 << LIAR),
    }


@pytest.mark.parametrize("walk", range(2))
def test_no_walk_breaks_an_invariant(table, walk):
    table.open()
    walker, before = Walk(table), table.status
    for _ in range(400):
        known = len(walker.events)
        walker.step()
        after = table.status
        assert [
            name
            for name, holds in invariants(before, after, walker.events[known:]).items()
            if not holds
        ] == []
        before = after
        if after["commits"] == 2:
            break
    assert before["commits"]
