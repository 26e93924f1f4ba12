"""What the pages show of a history: everything here is worked out from the chain's events.

A sealed round's figures come only from `Round.clear`, so a padded number is never shown as one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_chain.chain.node import to_hex
from fl_chain.chain.outcomes import ClientOutcome, Outcome
from fl_chain.chain.round_log import RoundLog
from fl_chain.explorer.aggregation import Aggregation
from fl_chain.explorer.history import Round
from fl_chain.explorer.ledger import Transaction
from fl_chain.protocol.encoding import ONE, UNIT
from fl_chain.protocol.parameters import ClientId, Seat
from fl_chain.protocol.reconstruction import agreements

SHADES = 8
SEALED = "sealed"
_PHASES = {
    "Opened": ["RoundOpened"],
    "Recording": ["ManifestRecorded", "ManifestSkipped"],
    "Attesting": ["UploadsAttested", "RoundSealed"],
    "Resolving": ["SharesPosted", "DistancesReconstructed"],
    "Filtering": [
        "ClientRejected",
        "ClientFlagged",
        "FilterPaused",
        "WeightsFixed",
        "VerdictVoted",
    ],
    "Opening": ["ModelVoted", "StaleOpeningReported", "ModelCommitted"],
    "Named a liar": ["EdgeNamed"],
    "Aborted": ["RoundAborted"],
    "Resetting the memory": ["MemoryResetVoted"],
    "Keys for later rounds": ["KeysAnnounced"],
}
# In robust deviations: beyond this, a figure is worth naming as a reason.
_NOTABLE = 3


@dataclass(frozen=True)
class Cell:
    """One client in one round of the grid. `style` names a shade of weight, or its outcome."""

    style: str
    text: str


def cells(past: Round) -> dict[ClientId, Cell]:
    """Each invited client's cell in the grid of clients and rounds."""
    cohort, hidden = len(past.brief.cohort), hides_weights(past)
    return {client.id: _cell(client, cohort, hidden) for client in past.outcomes}


def hides_weights(past: Round) -> bool:
    """Whether the round has weights, which cannot be shown."""
    log = past.unsealed or past.brief
    return log.hides_verdict and log.weights_hash is not None


def is_disputed(past: Round) -> bool:
    """Whether its viewing key gives another verdict than the one on the chain."""
    return past.unsealed is not None and past.unsealed.hides_verdict


def _cell(client: ClientOutcome, cohort: int, hidden: bool) -> Cell:
    match client.outcome:
        case Outcome.REJECTED:
            return Cell("rejected", f"rejected: {client.rejection}")
        case Outcome.FLAGGED if client.score is None:
            return Cell("flagged", "flagged; its score is sealed")
        case Outcome.FLAGGED:
            return Cell("flagged", f"flagged, score {client.score:.1f}")
        case Outcome.ABSENT:
            return Cell("absent", "absent")
    if hidden:
        return Cell(SEALED, "took part; its weight is sealed")
    if (fraction := client.weight_fraction) is None:
        return Cell("open", "no weight was fixed")
    shade = min(int(fraction * cohort / 1.5 * SHADES), SHADES - 1)  # darkest at 1.5 × an equal part
    return Cell(
        f"w{shade}", f"weight {fraction:.2%}" + ", capped by the crowd floor" * client.is_capped
    )


def suspects(rounds: list[Round]) -> Iterator[dict[str, Any]]:
    """Flagged and rejected clients, the most often first, each with its latest such round."""
    counts, seated, latest = Counter[ClientId](), Counter[ClientId](), {}
    for past in rounds:
        seated.update(past.seating.ids)
        for log in past.find("ClientFlagged", "ClientRejected"):
            counts[id_ := past.seating.id_of(log.args["client"])] += 1
            latest[id_] = past, log
    for id_, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        past, log = latest[id_]
        yield {"id": id_, "count": count, "of": seated[id_], "past": past, "log": log}


def reason(past: Round, seat: Seat) -> str:
    """Explains why a client was rejected or flagged. The rule gives only a score, so for a flag
    this says in which of the rule's inputs the client stands out."""
    if seat in past.brief.rejected:
        return f"rejected: {past.brief.rejected[seat]}"
    if (log := past.clear) is None:
        return SEALED
    if is_disputed(past):
        return "the edges voted so, but their verdict is not the rule's"
    return _standing_out(past, log, seat)


def _standing_out(past: Round, log: RoundLog, seat: Seat) -> str:
    positions = log.measurements.accepted()
    seats = [log.cohort[position] for position in positions]
    own = seats.index(seat)
    cosines = 1 - log.measurements.keep(positions).squared_distances / (2 * UNIT**2)
    agreement = (cosines.sum(axis=1) - 1) / (len(seats) - 1)
    norms = np.array([log.norms[s] for s in seats], float)
    np.fill_diagonal(cosines, -1)
    nearest = cosines.max(axis=1)
    usual, closest = np.median(agreement), past.seating.id_of(seats[cosines[own].argmax()])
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
            f"is nearly a copy of client {closest} (cosine {nearest[own]:.2f})"
            * bool(nearest[own] > 0.9),
        ),
    ]
    ranked = [(score, text) for score, text in sorted(candidates, reverse=True) if text]
    return "; ".join(
        text for place, (score, text) in enumerate(ranked) if not place or score > _NOTABLE
    )


def phases(past: Round) -> dict[str, list[Transaction]]:
    """A round's transactions, each under the first phase that it has an event of. Phases with none
    are left out."""
    phase_of: dict[Transaction, str] = {}
    for name, events in _PHASES.items():
        for log in past.find(*events):
            phase_of.setdefault(log.transaction, name)
    return {
        name: [transaction for transaction, phase in phase_of.items() if phase == name]
        for name in dict.fromkeys(phase_of.values())
    }


def edge_rows(past: Round) -> Iterator[dict[str, Any]]:
    """The rows of a round's table of edges."""
    agreed_chunks = agreements(past.log.posts, past.seating.thresholds)
    liars = {edge for agreement in agreed_chunks for edge in agreement.liars()}
    posts, ballots, votes, named = (
        {log.args["edge"]: log for log in past.find(name)}
        for name in ("SharesPosted", "VerdictVoted", "ModelVoted", "EdgeNamed")
    )
    for edge, keys in enumerate(past.seating.edges):
        agreed = edge not in liars if past.is_measured else None
        yield {
            "edge": edge,
            "account": to_hex(keys.account),
            "post": posts.get(edge),
            "agreed": agreed,
            "named": named.get(edge),
            "named_for_verdict": edge in past.log.named_for_verdict,
            "ballot": ballots.get(edge),
            "vote": votes.get(edge),
        }


def client_rows(past: Round) -> Iterator[dict[str, Any]]:
    """The rows of a round's table of clients, with their figures as text."""
    states, norms = cells(past), past.clear.norms if past.clear else {}
    recorded, hidden = past.log.manifest_hashes, hides_weights(past)
    events = {log.args["client"]: log for log in past.find("ClientFlagged", "ClientRejected")}
    cohort = past.brief.cohort
    for client in past.outcomes:
        norm = norms.get(client.seat)
        capped = "capped by the crowd floor, to hide its update among the others" * client.is_capped
        yield {
            "id": client.id,
            "account": to_hex(client.account),
            "norm": _figure(norm / ONE if norm else None, ".6g", client.seat in recorded),
            "weight": _figure(client.weight_fraction, ".2%", hidden and client.seat in cohort),
            "score": _figure(client.score, ".2f", client.outcome == Outcome.FLAGGED),
            "cell": states[client.id],
            "event": events.get(client.seat),
            "reason": reason(past, client.seat) if client.seat in events else capped,
        }


def _figure(value: float | None, form: str, exists: bool) -> str:
    """A figure that `exists`, but has no value here, is sealed."""
    return SEALED * exists if value is None else format(value, form)


def clients_in(past: Aggregation, seats: Iterable[Seat]) -> str:
    """Names the clients in these seats. A skipped manifest may claim one that does not exist."""
    ids = past.seating.ids
    return ", ".join(f"client {ids[seat]}" if seat < len(ids) else "nobody" for seat in seats)


def namings(among: Iterable[Aggregation]) -> dict[tuple[str, str], list[Aggregation]]:
    """The rounds or tallies in which edges were named, by each edge's account and its misdeed."""
    found: dict[tuple[str, str], list[Aggregation]] = {}
    for past in among:
        for args in past.brief.args("EdgeNamed"):
            deed = past.brief.misdeed_of(args["edge"])
            found.setdefault((args["account"], deed), []).append(past)
    return found


def heat_map(past: Round) -> Mapping[str, Any] | None:
    """A round's pairwise distances with their shades, or None if it has none. The scale is
    logarithmic, so that one far outlier does not wash out the rest."""
    if not past.is_measured or past.clear is None:
        return None
    distances = past.clear.distances(len(past.seating.clients))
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
    """How far each value is from the median, in robust standard deviations."""
    gaps = values - np.median(values)
    return gaps / (1.5 * np.median(np.abs(gaps)) + 1e-3)
