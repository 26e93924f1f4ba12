"""What the pages show of a history: everything here is worked out from the chain's events."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_chain.chain.node import to_hex
from fl_chain.explorer.history import Round
from fl_chain.explorer.ledger import Record
from fl_chain.explorer.round_audit import RoundAudit
from fl_chain.protocol.encoding import ONE, UNIT

SHADES = 8
_PHASES = {
    "Opened": ["RoundOpened"],
    "Recording": ["ManifestRecorded", "ManifestSkipped"],
    "Attesting": ["UploadsAttested", "RoundSealed"],
    "Resolving": ["SharesPosted", "DistancesReconstructed"],
    "Filtering": ["ClientRejected", "ClientFlagged", "FilterPaused", "WeightsFixed"],
    "Opening": ["ModelVoted", "StaleOpeningReported", "ModelCommitted"],
    "Named a liar": ["EdgeNamed"],
    "Aborted": ["RoundAborted"],
}
# In robust deviations: beyond this, a figure is worth naming as a reason.
_NOTABLE = 3


@dataclass(frozen=True)
class Cell:
    """A client in a round. `style` is a shade of weight, or what became of it."""

    style: str
    text: str


def cells(past: Round) -> dict[int, Cell]:
    """By client id."""
    log, shares, found = past.verdict, past.shares(), {}
    cohort, flagged, rejected = set(log.cohort), log.flagged, log.rejected
    for seat, id_ in enumerate(past.roster.ids):
        if seat in rejected:
            found[id_] = Cell("rejected", f"rejected: {rejected[seat]}")
        elif seat in flagged:
            found[id_] = Cell("flagged", f"flagged, score {flagged[seat]:.1f}")
        elif seat not in cohort and log.args("RoundSealed"):
            found[id_] = Cell("absent", "absent")
        elif shares is None:
            found[id_] = Cell("open", "no weight was fixed")
        else:  # the darkest is half again an equal share
            shade = min(int(shares[seat] * len(cohort) / 1.5 * SHADES), SHADES - 1)
            found[id_] = Cell(f"w{shade}", f"weight {shares[seat]:.2%}")
    return found


def suspects(rounds: list[Round]) -> Iterator[dict[str, Any]]:
    """Flagged and rejected clients, the most often first, each with its latest such round."""
    counts, seated, latest = Counter[int](), Counter[int](), {}
    for past in rounds:
        seated.update(past.roster.ids)
        for log in past.find("ClientFlagged", "ClientRejected"):
            counts[id_ := past.roster.ids[log.args["client"]]] += 1
            latest[id_] = past, log
    for id_, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        past, log = latest[id_]
        yield {"id": id_, "count": count, "of": seated[id_], "past": past, "log": log}


def reason(past: Round, seat: int) -> str:
    """The rule gives only a score, so this says in which of its inputs the client stands out."""
    log = past.log
    if seat in log.rejected:
        return f"rejected: {log.rejected[seat]}"
    positions = log.measurements.accepted()
    seats = [log.cohort[position] for position in positions]
    own = seats.index(seat)
    cosines = 1 - log.measurements.keep(positions).squared_distances / (2 * UNIT**2)
    agreement = (cosines.sum(axis=1) - 1) / (len(seats) - 1)
    norms = np.array([log.norms[s] for s in seats], float)
    np.fill_diagonal(cosines, -1)
    nearest = cosines.max(axis=1)
    usual, twin = np.median(agreement), past.roster.ids[seats[cosines[own].argmax()]]
    verb = "points against the others" if agreement[own] < 0 < usual else "agrees less than others"
    candidates = [
        (
            -_deviations(agreement)[own],
            f"{verb} (mean cosine {agreement[own]:.2f}, usually {usual:.2f})",
        ),
        (
            abs(_deviations(np.log(norms))[own]),
            f"its norm is {norms[own] / np.median(norms):.3g} × the median",
        ),
        (
            _deviations(nearest)[own],
            f"is nearly a copy of client {twin} (cosine {nearest[own]:.2f})"
            * bool(nearest[own] > 0.9),
        ),
    ]
    ranked = [(score, text) for score, text in sorted(candidates, reverse=True) if text]
    return "; ".join(
        text for place, (score, text) in enumerate(ranked) if not place or score > _NOTABLE
    )


def phases(past: Round) -> dict[str, list[Record]]:
    found = {name: [log.record for log in past.find(*events)] for name, events in _PHASES.items()}
    return {name: list(dict.fromkeys(records)) for name, records in found.items() if records}


def edge_rows(past: Round) -> Iterator[dict[str, Any]]:
    check = RoundAudit(past, "")
    list(check.distances())
    posts, votes, named = (
        {log.args["edge"]: log for log in past.find(name)}
        for name in ("SharesPosted", "ModelVoted", "EdgeNamed")
    )
    for edge, keys in enumerate(past.roster.edges):
        agreed = edge not in check.liars if past.is_measured else None
        yield {
            "edge": edge,
            "account": to_hex(keys.account),
            "post": posts.get(edge),
            "agreed": agreed,
            "named": named.get(edge),
            "vote": votes.get(edge),
        }


def client_rows(past: Round) -> Iterator[dict[str, Any]]:
    log, shares, states = past.log, past.shares(), cells(past)
    marks = {m.args["client"]: m for m in past.find("ClientFlagged", "ClientRejected")}
    norms, scores = log.norms, log.flagged
    for seat, id_ in enumerate(past.roster.ids):
        yield {
            "id": id_,
            "account": to_hex(past.roster.clients[seat]),
            "norm": norms[seat] / ONE if seat in norms else None,
            "share": shares[seat] if shares else None,
            "score": scores.get(seat),
            "cell": states[id_],
            "mark": marks.get(seat),
            "reason": reason(past, seat) if seat in marks else "",
        }


def heat_map(past: Round) -> Mapping[str, Any] | None:
    """Shaded on a log scale, so that one far outlier does not wash out the rest."""
    if not past.is_measured:
        return None
    distances = past.log.distances(len(past.roster.clients))
    known = distances[np.isfinite(distances) & ~np.eye(len(distances), dtype=bool)]
    if not known.size:
        return None
    low, high = np.log(np.maximum([known.min(), known.max()], 1e-30))
    with np.errstate(all="ignore"):
        place = (np.log(np.maximum(distances, 1e-30)) - low) / max(high - low, 1e-9)
    shades = np.nan_to_num(np.clip(place * SHADES, 0, SHADES - 1), nan=-1).astype(int)
    rows = [list(zip(*pair, strict=True)) for pair in zip(distances, shades, strict=True)]
    return {"rows": rows, "least": known.min(), "most": known.max()}


def _deviations(values: Any) -> Any:
    gaps = values - np.median(values)
    return gaps / (1.5 * np.median(np.abs(gaps)) + 1e-3)
