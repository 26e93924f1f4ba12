"""Works out the schema's next question from the list of columns and the chain."""

from collections.abc import Callable

from fl_chain.chain.state import Status
from fl_chain.chain.tallies import TalliesContract
from fl_chain.errors import Refusal
from fl_chain.protocol.parameters import Seating
from fl_chain.tallies.form import Totals
from fl_chain.tallies.scales import Agreed, Question
from fl_chain.tallies.topics import Survey


def follow_survey(
    survey: Survey, contract: TalliesContract, status: Status, fetch: Callable[[bytes], bytes]
) -> Question | Agreed:
    """The first question that has no committed answer as of `status`, or else the outcome. `fetch`
    gives a tally's sums by their hash."""
    step: Question | Agreed = Question(survey.subject, survey.columns, survey.classes)
    while isinstance(step, Question):
        number, sum_hash = contract.answer_to(step.subject, status)
        if sum_hash is None:
            break
        seating = contract.past(number).seating
        _check_same_parties(seating, status.seating)
        step = step.after(Totals.decode(step.form, fetch(sum_hash)), seating.thresholds)
    return step


def question_of(
    survey: Survey | None,
    contract: TalliesContract,
    status: Status,
    fetch: Callable[[bytes], bytes],
) -> Question:
    """The question of a running tally that the owner started. Raises `Refusal` unless that is the
    one which follows from this party's own list of columns."""
    if survey is None:
        raise Refusal("its file lists no columns to agree on")
    step = follow_survey(survey, contract, status, fetch)
    if not isinstance(step, Question) or step.subject != status.model_hash:
        raise Refusal("the question does not follow from the columns in its file")
    return step


def _check_same_parties(earlier: Seating, now: Seating) -> None:
    """With edges of its own, the owner could commit any sums, and so choose the next question."""
    if len(set(earlier.edges) - set(now.edges)) > now.thresholds.faulty:
        raise Refusal("an earlier question was answered through other edges")
