"""`fl-chain client`: trains in every round that invites it, until the federation stops."""

import logging
import time
from contextlib import nullcontext
from pathlib import Path

from fl_chain.deployment.client_tallies import ClientTallies
from fl_chain.deployment.consent import FileConsent
from fl_chain.deployment.participant import ClientOptions, Participant
from fl_chain.deployment.party import Party
from fl_chain.deployment.training import client_statistics
from fl_chain.errors import ChainError, InputError, Refusal
from fl_chain.learning.randomness import secret
from fl_chain.node.client import Client
from fl_chain.node.storage import uploads_on_disk
from fl_chain.protocol.parameters import Seating

logger = logging.getLogger(__name__)


def upload_seconds(seating: Seating) -> float:
    """Returns how long a client waits for one edge: briefly enough to get past e silent edges,
    twice over, before the deadline."""
    deadlines = seating.deadlines
    return max(deadlines.relay * 2 / 3, deadlines.upload / (2 * seating.thresholds.faulty + 2))


def run_client(party: Party, own: ClientOptions, state: Path | None, out: Path | None) -> Path:
    """Takes part in rounds until the federation stops. Saves the final model, to `out` or else in
    the client's `state` folder, and returns its path."""
    while (saved := _take_part_in(party, own, state, out)) is None:
        pass
    return saved


def _take_part_in(
    party: Party, own: ClientOptions, state: Path | None, out: Path | None
) -> Path | None:
    """Follows one set of contracts. None means that the party's file names their successors."""
    party.join()
    if own.reproducible and not party.is_on_local_chain:
        raise InputError(
            "--reproducible lets anyone regenerate this client's randomness, so it is only for "
            "chain 1337 or 31337 at a loopback address: leave it out"
        )
    with (
        nullcontext() if own.reproducible else secret(),
        party.state("client", state) as folder,
        party.transport(folder / "downloads", upload_seconds) as link,
    ):
        client = Client(party.identity, party.contract, link, uploads_on_disk(folder))
        consent, contract = FileConsent(party, folder), party.contract.tallies
        tallies = ClientTallies(party, contract, link, consent, folder) if contract else None
        if tallies and party.file.plan.columns and not _await_schema(party, own, tallies):
            return None
        participant = Participant(party, client, own, folder, consent, tallies)
        out = out or folder / "model.safetensors"
        logger.info("%s is client %d, with its state in %s", party.account, participant.id, folder)
        pause = 1.0
        while True:
            party.reread()
            if party.follow_upgrade():
                return None
            try:
                status = party.contract.status()
                pause = party.poll_seconds(status)
                if (final := participant.follow(status)) is not None:
                    participant.save(out, final)
                    return out
            except (ChainError, Refusal, OSError) as trouble:
                logger.warning("%s", trouble)
            time.sleep(pause)


def _await_schema(party: Party, own: ClientOptions, tallies: ClientTallies) -> bool:
    """Answers the schema's questions until the file has a schema, or names other contracts."""
    asked, statistics, pause = None, None, 1.0
    while columns := party.file.plan.columns:
        if columns != asked:
            asked, settings = columns, party.file.settings(own.settings)
            statistics = client_statistics(settings, columns.schema_table(), own.has_data)
            logger.info("its data has the file's columns; waiting for `fl-chain schema`")
        try:
            pause = party.poll_seconds(party.contract.status())
            tallies.answer_survey(statistics)
        except (ChainError, Refusal, OSError) as trouble:
            logger.warning("%s", trouble)
        time.sleep(pause)
        party.reread()
        if party.follow_upgrade():
            return False
    return True
