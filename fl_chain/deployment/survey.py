"""`fl-chain schema`: the owner asks the sites for each column's scale, and writes the schema."""

import logging
import time
from collections.abc import Iterator
from functools import partial

from fl_chain.chain.state import Status
from fl_chain.chain.tallies import TalliesContract
from fl_chain.config.validation import validated
from fl_chain.deployment import owner as work
from fl_chain.deployment.columns import Columns
from fl_chain.deployment.editing import Document, replace_columns
from fl_chain.deployment.party import Party
from fl_chain.errors import InputError, RoundFailed
from fl_chain.learning.data.schema import Schema
from fl_chain.node.survey import follow_survey
from fl_chain.node.transport import fetch_totals
from fl_chain.protocol.parameters import MAX_CLIENTS
from fl_chain.tallies.form import fewest_sites
from fl_chain.tallies.scales import Agreed, Question
from fl_chain.tallies.topics import Survey

logger = logging.getLogger(__name__)


def agree_on_schema(owner: Party) -> tuple[Columns, Agreed]:
    """Puts the questions that are still open, and replaces the file's columns by the schema. If it
    is interrupted, the same command goes on."""
    file = owner.file
    if (columns := file.plan.columns) is None:
        has = "has a schema already" if file.plan.declared_schema else "lists no [columns]"
        raise InputError(f"{file.path} {has}: `fl-chain schema --from FILE` drafts such a list")
    validated(Schema, columns.schema_table(), " in the columns")
    if not file.settings().answers("schema"):
        raise InputError(
            "a schema needs exact sums of the sites' columns, which no privacy or leakage budget "
            "covers: set tallies=schema to allow them"
        )
    if file.thresholds.clients < len(file.plan.client):
        raise InputError(
            f"a schema is agreed on by up to {MAX_CLIENTS} clients, who must all be invited: enrol "
            "the others, and set invited, afterwards"
        )
    work.check_owner(owner)
    if any(owner.join().model_hash):
        raise InputError("the first model is published, so the schema can no longer change")
    assert owner.contract.tallies is not None
    agreed = _ask(owner, owner.contract.tallies, columns.survey)
    table = columns.schema_table(agreed)
    validated(Schema, table, " in the schema")

    def edit(document: Document) -> None:
        replace_columns(document, table)

    work.amend(owner, edit)
    return columns, agreed


def describe(columns: Columns, agreed: Agreed) -> Iterator[str]:
    """Says what the sites agreed on, a line for each column."""
    yield f"{agreed.sites} sites agreed on the schema"
    for name, found in zip([*columns.numbers, columns.label], agreed.columns, strict=False):
        if found is None:
            yield f"{name}: left out, as too few sites have values in it"
        else:
            yield (
                f"{name}: mean {found.mean:.4g}, scale {found.scale:.4g}"
                + ", with gaps" * found.gaps
            )
    if columns.classes and agreed.class_counts:
        pairs = zip(columns.classes, agreed.class_counts, strict=True)
        yield f"{columns.label}: " + ", ".join(f"{count:,} {name}" for name, count in pairs)


def _ask(owner: Party, tallies: TalliesContract, survey: Survey) -> Agreed:
    asked = None
    while True:
        status = _await_end(owner, tallies)
        with owner.edge_transport(owner.contract.status()) as link:
            fetch = partial(fetch_totals, link, range(len(owner.file.edges)))
            step = follow_survey(survey, tallies, status, fetch)
        if not isinstance(step, Question):
            return step
        if tallies.answer_to(step.subject, status)[0]:
            raise RoundFailed(
                "the edges opened a sum and failed to commit it, so that question is never put "
                "again: see that they run, reorder the columns, and apply that with `owner set`"
            )
        if step.subject == asked:
            raise RoundFailed(_why_aborted(owner, tallies, status))
        tallies.ask(owner.identity, asked := step.subject, step.has_counts)


def _await_end(owner: Party, tallies: TalliesContract) -> Status:
    """Waits until the last tally has ended, and that is final."""
    said = None
    while True:
        status = tallies.status()
        if status.has_ended(tallies.confirmed(status, owner.finality)):
            return status
        if said != status.round:
            said, seconds = status.round, status.seating.deadlines.upload
            logger.info("%s: waiting for the sites' answers, for up to %d s", status.name, seconds)
        time.sleep(owner.poll_seconds(status))


def _why_aborted(owner: Party, tallies: TalliesContract, status: Status) -> str:
    seating = status.seating
    silent = [seating.account_of(seat) for seat in seating.seats if seat not in status.cohort]
    return (
        f"{status.name} was aborted, as {tallies.log(status, 'RoundAborted').abort_reason}: it "
        f"needs {fewest_sites(seating.thresholds)}"
        + (f", and {', '.join(map(owner.file.name_of, silent))} sent nothing" if silent else "")
        + ". Start the edges and the clients with this file, and run this again"
    )
