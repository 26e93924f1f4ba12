"""`fl-chain owner upgrade`: moves a federation, with its members and its model, to new contracts.

Two successors with different cohorts would open two sums on one model. So the old contracts first
end for good, and only once that is final do the new ones take over from them.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fl_chain.chain.abi import SHIPPED
from fl_chain.chain.aggregation import AggregationContract
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.roster import Enrolment, Membership, RosterContract
from fl_chain.chain.state import Status
from fl_chain.deployment import owner as work
from fl_chain.deployment.editing import assign_all, read_document
from fl_chain.deployment.party import Party
from fl_chain.errors import InputError, Reverted
from fl_chain.protocol.parameters import MAX_ENROLLED, Address, ClientId

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 60


def upgrade(owner: Party, assignments: Sequence[str], artifacts: Path = SHIPPED) -> str:
    """Deploys the successor that the file describes after `assignments`, writes it into the file,
    and returns its address. If it is interrupted, the same command goes on."""
    old, document = owner.contract, read_document(owner.file.path)
    work.check_owner(owner)
    assign_all(document, assignments)
    rule = work.prepare_deployment(owner, document, artifacts)
    wanted = work.membership_of(owner.file, *work.enrolled_ids(old.registry))

    if named := old.successor():
        roster = RosterContract(owner.node, named, artifacts)
    else:
        with_gaps = _with_gaps_filled(wanted)
        roster = RosterContract.deploy(
            owner.node, owner.identity, with_gaps, rule, artifacts=artifacts
        )
        if with_gaps != wanted:
            roster.amend(owner.identity, wanted)
        roster.succeed(owner.identity, old.address)
        if old.kind.version > 1:
            old.registry.retire(owner.identity, roster.address)
        else:
            work.stop(owner)

    if served := roster.federation():
        new = FederationContract(owner.node, served, artifacts)
    else:
        logger.info("waiting until the last round on the old contracts has ended, and is final")
        _wait(owner, old, Status.has_ended)
        new = work.deploy_federation(owner, roster, artifacts)
    if (tallies := new.tallies) is None:
        if old.tallies:
            _wait(owner, old.tallies, Status.has_ended)
        tallies = new.deploy_tallies(owner.identity)
    logger.info("waiting until the new contracts are final")
    _wait(owner, tallies, lambda *_: True)
    return work.record_deployment(owner, document, new)


def _with_gaps_filled(wanted: Membership) -> Membership:
    """Clients keep their ids, but a roster hands those out in order. So the ids of clients that
    have left are enrolled too, under accounts that nobody has, and are then removed."""
    if (count := max(wanted.clients) + 1) > MAX_ENROLLED:
        raise InputError(
            f"the federation has used {count:,} client ids, and an upgrade keeps at most "
            f"{MAX_ENROLLED:,}: deploy a new one, and publish the model with --weights"
        )
    vacant = (
        (ClientId(id_), Enrolment(Address((id_ + 1).to_bytes(20, "big")))) for id_ in range(count)
    )
    return replace(wanted, clients={**dict(vacant), **wanted.clients})


def _wait(
    owner: Party, contract: AggregationContract, is_done: Callable[[Status, Status], bool]
) -> None:
    """Waits for a condition on the present status and the last final one."""
    block, seen_at = -1, 0.0
    while True:
        status = contract.status()
        if (final := contract.confirmed(status, owner.finality)) and is_done(status, final):
            return
        if status.block != block:
            block, seen_at = status.block, time.monotonic()
        quiet = min(status.seating.deadlines.relay / 4, _QUIET_SECONDS)
        # Any one edge can start a tally or a round that the others have no reason to end.
        if status.deadlines and status.now > status.deadlines[-1]:
            with suppress(Reverted):
                contract.advance(owner.identity, status.round)
        if time.monotonic() > seen_at + quiet:
            # A chain that makes blocks only for transactions would never get there.
            sent = owner.node.send(owner.identity, owner.identity.address, b"")
            block = int(sent.receipt["blockNumber"], 16)
        else:
            time.sleep(owner.poll_seconds(status))
