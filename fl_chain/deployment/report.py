"""`fl-chain status`: the federation as the chain and the edges' health show it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from typing import Any

from eth_utils.address import to_checksum_address

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.outcomes import Outcomes
from fl_chain.chain.round_log import RoundLog
from fl_chain.chain.state import Phase, Status
from fl_chain.deployment.party import Party, Reader
from fl_chain.deployment.viewing import keys_at_edges, unseal
from fl_chain.errors import Refusal
from fl_chain.network.http_client import HttpClient
from fl_chain.protocol.parameters import Address
from fl_chain.tallies.validation import Validation


def gather(reader: Reader) -> dict[str, Any]:
    """Collects what `status --json` prints, from the chain and from each edge's `/health`."""
    contract, file = reader.contract, reader.file
    status, membership = contract.status(), contract.registry.membership()
    log, seating = contract.log(status), status.seating
    outcomes = Outcomes(seating, log)

    def member(account: Address) -> dict[str, Any]:
        return {"name": file.name_of(account), "account": to_checksum_address(account)}

    def health(account: Address) -> list[str]:
        try:
            return list(http_client.health(file.endpoints[account])["problems"])
        except KeyError:
            return ["the file has no address for it"]
        except Refusal as refusal:
            return [str(refusal)]

    def outcome(account: Address) -> str:
        client = outcomes.of(account) if status.round else None
        return client.outcome.value if client else "not invited"

    accounts = [edge.account for edge in membership.edges]
    with closing(HttpClient()) as http_client, ThreadPoolExecutor(len(accounts)) as pool:
        problems = list(pool.map(health, accounts))
    ahead = [deadline - status.now for deadline in status.deadlines if deadline >= status.now]
    validations, stopped_early, missed = contract.validations(), False, list[str]()
    if tallies := contract.tallies:
        tally = tallies.status()
        standing = tallies.standing(tally)
        stopped_early = standing.has_stopped(tally, status, file.topics.patience)
        if tally.phase == Phase.COMMITTED and len(membership.clients) == len(tally.seating.ids):
            answered = list(map(tally.seating.account_of, tallies.accepted(tally)))
            missed = [file.name_of(site) for site in standing.panel if site not in answered]
    return {
        "chain": seating.chain_id,
        "contract": to_checksum_address(contract.address),
        "distances": seating.kind.distances,
        "block": status.block,
        "round": status.round,
        "phase": status.phase.name.lower(),
        "seconds_to_deadline": ahead[0] if ahead else None,
        "abort_reason": log.abort_reason,
        "models": status.commits,
        "rounds": status.models,
        "stopped": status.finished or stopped_early,
        "stopped_early": stopped_early and not status.finished,
        "validation": [{"model": n, **asdict(found)} for n, found in validations.items()],
        "missing_from_panel": missed,
        "awaits_schema": file.plan.columns is not None,
        "model_hash": status.model_hash.hex() if any(status.model_hash) else None,
        "edges": [
            {**member(account), "ether": reader.node.balance(account) / 10**18, "problems": found}
            for account, found in zip(accounts, problems, strict=True)
        ],
        "named": [file.name_of(seating.edges[edge].account) for edge in status.named],
        "named_for": {file.name_of(seating.edges[e].account): log.misdeed_of(e) for e in log.named},
        "clients": [
            {
                **member(s.account),
                "id": id_,
                "now": outcome(s.account),
                "flagged": s.flagged,
                "rejected": s.rejected,
            }
            for id_, s in enumerate(contract.registry.standings())
            if s.enrolled
        ],
        "auditors": list(map(member, file.auditors)),
        "differences": [difference.text for difference in reader.differences()],
    }


def last_verdict(party: Party) -> dict[str, Any] | None:
    """Each client's weight and score in the last judged round; None if there is none. Where that
    round cannot be unsealed with the party's key, `withheld` says why."""
    if (judged := _last_judged(party.contract)) is None:
        return None
    status, log = judged
    try:
        outcomes = Outcomes(
            status.seating, _unsealed(party, status, log) if log.ballot_hash else log
        )
    except Refusal as refusal:
        return {"round": status.round, "withheld": str(refusal), "clients": []}
    clients = [
        {"id": client.id, "weight": client.weight_fraction, "score": client.score}
        for client in outcomes
    ]
    return {"round": status.round, "withheld": None, "clients": clients}


def _last_judged(contract: FederationContract) -> tuple[Status, RoundLog] | None:
    for status in contract.rounds():
        if (log := contract.log(status)).ballot_hash or log.weights:
            return status, log
    return None


def _unsealed(party: Party, status: Status, log: RoundLog) -> RoundLog:
    with keys_at_edges(party) as keys:
        rule = party.contract.private_judge
        unsealed = unseal(keys, rule, status.round, status.seating, log, status.sealed_at)
    if unsealed is None:
        raise Refusal("the chartered time to view it is over")
    if unsealed.hides_verdict:
        raise Refusal("the edges fixed a verdict that is not the rule's: run `fl-chain audit`")
    return unsealed


def lines(report: dict[str, Any]) -> list[str]:
    """Formats the report of `gather` for a terminal."""
    state = f"round {report['round']}: {report['phase']}"
    if report["abort_reason"]:
        state += f", as {report['abort_reason']}"
    if report["seconds_to_deadline"] is not None:
        state += f", {report['seconds_to_deadline']} s to its next deadline"
    models = "stopped" if report["stopped"] else f"of {report['rounds']}"
    models += " early" * report["stopped_early"]
    first = "run `fl-chain schema`" if report["awaits_schema"] else "publish the first"
    width = max(len(member["name"]) for member in report["edges"] + report["clients"])
    named, verdict = report["named_for"], report.get("verdict")
    figures = {client["id"]: _figures(client) for client in verdict["clients"]} if verdict else {}
    return [
        f"contract {report['contract']} on chain {report['chain']}, at block {report['block']}",
        f"distances are {report['distances']}",
        state,
        f"models: {report['models']}, {models}; the latest is {report['model_hash']}"
        if report["model_hash"]
        else f"no model yet: the owner must {first}",
        *_validation(report["validation"]),
        *(
            f"the scores are not pooled, as {name} did not answer"
            for name in report["missing_from_panel"]
        ),
        *(
            f"edge    {edge['name']:<{width}}  {edge['ether']:.4g} ether, "
            + ("; ".join(edge["problems"]) or "healthy")
            + (f", NAMED for {named[edge['name']]}" if edge["name"] in named else "")
            for edge in report["edges"]
        ),
        *(
            f"client  {client['name']:<{width}}  {client['now']}; flagged in {client['flagged']} "
            f"rounds, rejected in {client['rejected']}{figures.get(client['id'], '')}"
            for client in report["clients"]
        ),
        *(f"auditor {auditor['name']}" for auditor in report["auditors"]),
        *([_about(verdict)] if "verdict" in report else []),
        *(f"the file differs: {difference}" for difference in report["differences"]),
    ]


def _validation(entries: list[dict[str, Any]]) -> list[str]:
    """The last model's scores, and the best's."""
    best = [entry for entry in entries if entry["is_best"]]
    shown = {
        e["model"]: (title, e) for title, of in (("last", entries), ("best", best)) for e in of[-1:]
    }
    return [
        f"validation of the {title} model, {number}: "
        f"{Validation.load({key: v for key, v in entry.items() if key != 'model'})}"
        for number, (title, entry) in shown.items()
    ]


def _figures(client: dict[str, Any]) -> str:
    weight = "no weight" if client["weight"] is None else f"weight {client['weight']:.2%}"
    return f"; {weight}" + ("" if client["score"] is None else f", score {client['score']:.2f}")


def _about(verdict: dict[str, Any] | None) -> str:
    if verdict is None:
        return "no round has been judged yet"
    if verdict["withheld"]:
        return f"the weights of round {verdict['round']} stay sealed: {verdict['withheld']}"
    return f"weights, and flagged clients' scores, are those of round {verdict['round']}"
