"""A client's part in tallies: one answer to each."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fl_chain.chain.state import Status
from fl_chain.chain.tallies import TalliesContract
from fl_chain.node.survey import question_of
from fl_chain.node.transport import fetch_totals
from fl_chain.node.uploader import Uploader
from fl_chain.protocol.messages import Upload
from fl_chain.protocol.parameters import Seat
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.upload import deal
from fl_chain.sharing.field import Integers, embed
from fl_chain.tallies.form import Answer, Form
from fl_chain.tallies.scales import Question
from fl_chain.tallies.topics import Survey


class TallyClient(Uploader):
    """Answers tallies for one key. Its transport must be a `TallyTransport`."""

    contract: TalliesContract

    def question(self, survey: Survey | None, status: Status) -> Question:
        """The schema's question that this tally asks. Raises `Refusal` if it asks another."""
        link, edges = self.transport.among(status.seating), self._edges(status.seating)
        return question_of(survey, self.contract, status, partial(fetch_totals, link, edges))

    def submit(self, form: Form, answer: Callable[[], Answer | None], status: Status) -> Upload:
        """Shares an answer, which it asks for only if it has signed none for this tally.

        To decline, it shares zeros. They do not have the form, so they are left out, and nobody
        waits for this site until the deadline.
        """

        def dealt(seat: Seat) -> Upload:
            keys = self.sealing_keys(status.invitation)
            given = answer()
            vector = np.zeros(form.dimension, np.int64) if given is None else form.vector(given)
            return self.deal(status, seat, vector, keys)

        return self._submit(status, dealt)

    def deal(
        self, status: Status, seat: Seat, vector: Integers, keys: list[bytes | None]
    ) -> Upload:
        """Makes the tally's upload, under fresh secret seeds."""
        seating = status.seating
        return deal(
            status.invitation,
            seat,
            self.identity,
            norm=1,
            direction=embed(vector),
            seeds=Seeds.draw(seating.context(status.round, seat), seating.coalitions),
            timestamp=status.now,
            sealing_keys=keys,
        )
