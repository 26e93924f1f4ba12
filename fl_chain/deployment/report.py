"""`fl-chain status`: the federation as the chain and the edges' health show it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from eth_utils.address import to_checksum_address

from fl_chain.chain.outcomes import Outcomes
from fl_chain.deployment.party import Reader
from fl_chain.errors import Refusal
from fl_chain.network.http_client import HttpClient
from fl_chain.protocol.parameters import Address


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
    return {
        "chain": seating.chain_id,
        "contract": to_checksum_address(contract.address),
        "block": status.block,
        "round": status.round,
        "phase": status.phase.name.lower(),
        "seconds_to_deadline": ahead[0] if ahead else None,
        "abort_reason": log.abort_reason,
        "models": status.commits,
        "rounds": status.models,
        "stopped": status.finished,
        "model_hash": status.model_hash.hex() if any(status.model_hash) else None,
        "edges": [
            {**member(account), "ether": reader.node.balance(account) / 10**18, "problems": found}
            for account, found in zip(accounts, problems, strict=True)
        ],
        "named": [file.name_of(seating.edges[edge].account) for edge in status.named],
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
        "differences": [difference.text for difference in reader.differences()],
    }


def lines(report: dict[str, Any]) -> list[str]:
    """Formats the report of `gather` for a terminal."""
    state = f"round {report['round']}: {report['phase']}"
    if report["abort_reason"]:
        state += f", as {report['abort_reason']}"
    if report["seconds_to_deadline"] is not None:
        state += f", {report['seconds_to_deadline']} s to its next deadline"
    models = "stopped" if report["stopped"] else f"of {report['rounds']}"
    width = max(len(member["name"]) for member in report["edges"] + report["clients"])
    return [
        f"contract {report['contract']} on chain {report['chain']}, at block {report['block']}",
        state,
        f"models: {report['models']}, {models}; the latest is {report['model_hash']}"
        if report["model_hash"]
        else "no model yet: the owner must publish the first",
        *(
            f"edge    {edge['name']:<{width}}  {edge['ether']:.4g} ether, "
            + ("; ".join(edge["problems"]) or "healthy")
            + (", NAMED for wrong shares" if edge["name"] in report["named"] else "")
            for edge in report["edges"]
        ),
        *(
            f"client  {client['name']:<{width}}  {client['now']}; flagged in {client['flagged']} "
            f"rounds, rejected in {client['rejected']}"
            for client in report["clients"]
        ),
        *(f"the file differs: {difference}" for difference in report["differences"]),
    ]
