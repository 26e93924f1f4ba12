"""Tallies on the real contracts: exact, private and live, whatever e edges and f sites do."""

from dataclasses import replace

import numpy as np
import pytest

from fl_chain import LocalFederation
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.development import fund, mine, skip_time
from fl_chain.chain.finality import Finality
from fl_chain.chain.roster import Enrolment, RosterContract
from fl_chain.chain.state import Phase
from fl_chain.chain.tallies import Result
from fl_chain.errors import Refusal, Reverted
from fl_chain.node import tally_edge
from fl_chain.node import transport as requests
from fl_chain.node.edge import Edge
from fl_chain.node.handler import RequestHandler
from fl_chain.node.storage import MemoryStore
from fl_chain.node.survey import follow_survey
from fl_chain.node.tally_client import TallyClient
from fl_chain.node.tally_edge import TallyEdge
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.measurements import unpack_words
from fl_chain.protocol.shares import share_of_sum
from fl_chain.sharing.shamir import interpolate
from fl_chain.simulation.tallies import LocalTallies
from fl_chain.tallies import shares
from fl_chain.tallies.form import Totals
from fl_chain.tallies.scales import Question
from fl_chain.tallies.topics import Survey, Topics
from fl_chain.tallies.validation import FORM, Validation, answer
from tests.promises.driving import restart, settle
from tests.promises.hostile import turn
from tests.tallies.sites import binary, hospital, random_answer, statistics, survey

SURVEY = Survey(b"\x01" * 32, columns=2, classes=2)
FIRST_QUESTION = Question(SURVEY.subject, 2, 2)


class Consortium:
    """Seven sites with f = 1, and a record of every sum that an edge opened."""

    def __init__(self, federation, rng, monkeypatch):
        self.federation, self.rng, self.opened = federation, rng, []
        self.tallies = LocalTallies(federation)
        self.contract, self.owner = self.tallies.contract, federation.owner
        conclude = tally_edge.conclude

        def noting(totals, *rest):
            self.opened.append(totals)
            return conclude(totals, *rest)

        monkeypatch.setattr(tally_edge, "conclude", noting)

    def train(self):
        self.federation.aggregate(list(1 + self.rng.standard_normal((7, 5))))

    def score(self, answers):
        self.train()
        return self.tallies.scores(answers)

    def random_answers(self, sites=range(7)):
        return {site: random_answer(self.rng, FORM) for site in sites}

    def check_last(self, answers, panel):
        plain = Totals.plain(FORM, list(answers.values()), [answers[site] for site in panel])
        assert self.opened[-1].encode() == plain.encode()

    def next_question(self):
        link = self.tallies.clients[0].transport.among((status := self.contract.status()).seating)
        return follow_survey(
            SURVEY,
            self.contract,
            status,
            lambda hash_: requests.fetch_totals(link, range(5), hash_),
        )


@pytest.fixture
def consortium(request, rng, monkeypatch):
    options = {"distances": "sealed", **getattr(request, "param", {})}
    with LocalFederation(7, topics=Topics(SURVEY, scores=True), **options) as federation:
        yield Consortium(federation, rng, monkeypatch)


class LyingTallyEdge(TallyEdge):
    """Posts wrong validity shares, and is the first to vote, for a result of its own."""

    def _measure(self, status, edge):
        honest = super()._measure(status, edge)
        return honest[:-1] + bytes([honest[-1] ^ 1])

    def _is_needed(self, status, degree):
        return True

    def _open(self, status):
        if (opened := super()._open(status)) and self.state.index not in status.voted:
            lie = Validation.decode(b'[1,{"scores":{},"sites":7,"pooled":true,"is_best":true}]')
            self.contract.vote(self.identity, status, Result(b"\x66" * 32, lie))
        return opened


class WrongShares(RequestHandler):
    def handle(self, caller, request):
        found = super().handle(caller, request)
        if isinstance(request, requests.GetShareOfSum | requests.GetTotals):
            return bytes([found[0] ^ 1]) + bytes(found[1:])
        return found


def make_a_liar(edge):
    turn(edge.tallies, LyingTallyEdge)
    edge.handler.__class__ = WrongShares


@pytest.mark.parametrize(
    "consortium", [{}, {"edges": 9, "colluding_edges": 2, "distances": "public"}], indirect=True
)
def test_tallies_equal_plain_sums_though_edges_lie(consortium):
    liars = list(range(consortium.federation.thresholds.faulty))
    for liar in liars:
        make_a_liar(consortium.federation.edges[liar])
    for absent in (None, 3, None):
        answers = consortium.random_answers(site for site in range(7) if site != absent)
        found = consortium.score(answers)
        consortium.check_last(answers, answers if absent is None else ())
        assert (found.sites, found.pooled) == (len(answers), absent is None)
        assert list(consortium.contract.status().named) == liars


def test_a_tally_ends_with_an_edge_dead_and_another_restarted(consortium):
    consortium.train()
    consortium.federation.edges[1].tallies.step = lambda: False
    consortium.contract.ask_for_scores(consortium.owner)
    answers, status = consortium.random_answers(), consortium.contract.status()
    for site, given in answers.items():
        consortium.tallies.clients[site].submit(FORM, lambda given=given: given, status)
    restart(consortium.federation, 2, consent=consortium.federation.edges[0].tallies.state.consent)
    assert consortium.tallies.play(FORM, {}).phase == Phase.COMMITTED
    consortium.check_last(answers, answers)


def two_votes(vector):
    vector[:2] = 1


def three_votes_for_and_two_against(vector):
    vector[:2] = -2, 3


def two_votes_and_no_cut(vector):
    """The choices' squares still add up to their count."""
    vector[:2], vector[2 : 2 + FORM.choices[1]] = 1, 0


def a_negative_vote(vector):
    vector[:2] = 0, -1


def a_longer_count(vector):
    vector[FORM.parts[1].span.start] += 2**12


def length_moved_from_the_curves_to_the_counts(vector):
    """The whole vector keeps its length."""
    counts, curves = (FORM.parts[i].span.stop - 4 for i in (1, 2))
    vector[[counts, curves]] = vector[[curves, counts]]


def squares_that_wrap_around(vector):
    """2^31 squares to 2 modulo p, as two ones do, so every equation of the form holds."""
    start = FORM.parts[2].span.start
    assert list(vector[start : start + 2]) == [1, 1]
    vector[start : start + 2] = 2**31, 0


CHEATS = [
    two_votes,
    three_votes_for_and_two_against,
    two_votes_and_no_cut,
    a_negative_vote,
    a_longer_count,
    length_moved_from_the_curves_to_the_counts,
    squares_that_wrap_around,
]


class Cheat(TallyClient):
    def deal(self, status, seat, vector, keys):
        self.cheat(vector)
        return super().deal(status, seat, vector, keys)


def test_an_answer_that_breaks_the_form_is_left_out(consortium):
    for cheat in CHEATS:
        turn(consortium.tallies.clients[4], Cheat, cheat=cheat)
        answers = consortium.random_answers()
        answers[4].curves[0, 0, :2] = 1
        consortium.score(answers)
        del answers[4]
        consortium.check_last(answers, answers)
    turn(consortium.tallies.clients[4], Cheat, cheat=lambda vector: None)
    consortium.score(consortium.random_answers())
    assert consortium.opened[-1].sites == 7


def test_one_sites_counts_do_not_leak(consortium):
    """An edge subtracts tallies with and without site 6, whose rows are all that differs between
    two worlds. It also reads all that the chain reconstructs."""
    sites = [hospital(consortium.rng, 80, -2) for _ in range(7)]

    def view(times, present=range(7)):
        own = [np.tile(part, times) for part in sites[6]]
        evaluations = [binary(*site) for site in (*sites[:6], own)]
        consortium.score({site: answer(evaluations[site], True, None) for site in present})
        status = consortium.contract.status()
        assert not any(consortium.contract.log(status).packed_measurements)
        return consortium.opened[-1]

    everyone = view(1)
    assert everyone.pooled == 7
    assert everyone.segments[:2].sum() == 7 * 80
    assert not view(1, range(6)).pooled
    # Nor does it help that a hostile site stays away, and so changes the set.
    assert view(1, range(1, 7)).encode() == view(9, range(1, 7)).encode()


def test_a_site_that_comes_after_the_panel_is_fixed_votes_but_adds_no_count(consortium):
    for _ in range(2):  # it may only be late
        assert not consortium.score(consortium.random_answers(range(6))).pooled
    assert consortium.score(consortium.random_answers(range(6))).pooled
    consortium.score(answers := consortium.random_answers())
    consortium.check_last(answers, range(6))


def test_the_owner_cannot_swap_a_site_out_of_the_panel_by_its_id(consortium):
    """No party's file has ids, so each would consent, and two sums would differ by one site."""
    federation, clients = consortium.federation, consortium.tallies.clients
    consortium.score(consortium.random_answers(range(6)) | {6: None})
    roster = federation.contract.registry
    honest = roster.membership()
    vacant = {**honest.clients, 6: Enrolment(Identity().address)}
    for enrolled in (vacant, {**honest.clients, 0: honest.clients[6], 6: honest.clients[0]}):
        roster.amend(consortium.owner, replace(honest, clients=enrolled))
    for own in (federation.clients, clients):
        own[0], own[6] = own[6], own[0]
    consortium.score(answers := consortium.random_answers())
    consortium.check_last(answers, range(1, 7))


def test_a_site_that_declines_is_not_waited_for_and_too_few_answers_open_nothing(consortium):
    consortium.train()
    before = consortium.contract.status().now
    assert (
        consortium.tallies.scores(dict.fromkeys(range(7)) | consortium.random_answers(range(3)))
        is None
    )
    status = consortium.contract.status()
    assert consortium.contract.log(status).abort_reason == "too few sites answered"
    assert status.now < before + status.seating.deadlines.relay
    assert not consortium.opened
    assert not any(edge.state.opening for edge in consortium.tallies.edges)
    assert [standing.rejected for standing in consortium.contract.registry.standings()] == [0] * 7


def test_what_edges_exchange_is_hidden_under_shares_of_zero(consortium, monkeypatch):
    """Without those, the polynomials through the shares would be products of the bins' own."""
    monkeypatch.setattr(TallyEdge, "prune", lambda self: None)
    consortium.score(consortium.random_answers())
    edges, status = consortium.tallies.edges, consortium.contract.status()
    held = [list(edge.state.inbox.held.values()) for edge in edges]
    sent = {k: shares.share_of_totals(k, held[k], held[k], b"", FORM) for k in range(3)}
    posted = {k: shares.validity(k, held[k], status.seal, FORM) for k in range(3)}
    monkeypatch.setattr(shares, "zero_shares", lambda count, *_: np.zeros(count, np.uint64))
    bare = {k: shares.share_of_totals(k, held[k], held[k], b"", FORM) for k in range(3)}
    assert np.array_equal(interpolate(sent), interpolate(bare))
    assert (sent[0] != bare[0]).all()
    assert (posted[0] != shares.validity(0, held[0], status.seal, FORM)).all()
    assert len(sent[0]) < len(share_of_sum(0, held[0], [1] * 7)) / 10  # no bin, digit or slack
    assert len(unpack_words(consortium.contract.log(status).packed_measurements)) == 2 * 7


def test_each_model_is_scored_once_and_only_members_ask(consortium):
    contract, stranger = consortium.contract, consortium.federation.clients[0].identity
    fund(contract.node, stranger.address)
    with pytest.raises(Reverted, match="NothingToScore"):
        contract.ask_for_scores(consortium.owner)
    with pytest.raises(Reverted, match="NotTheOwner"):
        contract.ask(consortium.federation.edges[0].identity, SURVEY.subject, False)
    consortium.train()
    with pytest.raises(Reverted, match="NotAnEdge"):
        contract.ask_for_scores(stranger)
    with pytest.raises(Reverted, match="ModelAlreadyPublished"):
        contract.ask(consortium.owner, SURVEY.subject, False)
    assert consortium.tallies.scores(consortium.random_answers(range(2))) is None
    with pytest.raises(Reverted, match="NothingToScore"):
        contract.ask_for_scores(consortium.owner)


def test_the_best_model_follows_the_majority_and_edges_keep_it(consortium):
    site = binary(*hospital(consortium.rng, 50, 0))

    def vote(preferring):
        return consortium.score({n: answer(site, n < preferring, None) for n in range(7)}).is_best

    assert [vote(0), vote(4)] == [True, True]
    best = consortium.federation.contract.status().model_hash
    assert not any(vote(3) for _ in range(6))
    standing = consortium.contract.standing(consortium.contract.status())
    assert (standing.best, standing.best_model, standing.since_best) == (2, best, 6)
    consent = consortium.federation.edges[0].tallies.state.consent
    restart(consortium.federation, 4, "models", consent=consent)
    consortium.train()
    assert all(edge.state.stored_model(best) for edge in consortium.federation.edges)


def strangers(count):
    return [Identity() for _ in range(count)]


def test_the_owner_cannot_seat_other_edges_for_a_tally(consortium):
    federation, own = consortium.federation, strangers(5)
    roster, honest = federation.contract.registry, federation.contract.registry.membership()
    consortium.train()
    roster.amend(consortium.owner, replace(honest, edges=[edge.edge_keys for edge in own]))
    federation.contract.open_round(consortium.owner)
    consortium.contract.ask_for_scores(consortium.owner)
    assert list(consortium.contract.status().seating.edges) == list(honest.edges)


@pytest.mark.parametrize(("replaced", "best"), [(1, 1), (2, 0)])
def test_a_best_model_is_dropped_once_more_than_e_of_its_edges_have_gone(
    consortium, replaced, best
):
    """They may have been the owner's, seated for a round to commit a trap and call it the best."""
    federation = consortium.federation
    consortium.score(consortium.random_answers())
    for k, key in enumerate(strangers(replaced)):
        fund(federation.node, key.address)
        link = requests.MemoryTransport(key.address, lambda edge: federation.edges[edge].handler)
        old = federation.edges[k].state
        storage = replace(old.storage, sealing_keys=MemoryStore())
        federation.edges[k] = Edge(key, old.contract, link, storage, consent=old.tallies.consent)
    roster = federation.contract.registry
    edges = [edge.identity.edge_keys for edge in federation.edges]
    roster.amend(consortium.owner, replace(roster.membership(), edges=edges))
    for edge in federation.edges:
        edge.announce_keys(edge.state.refresh())
    consortium.train()
    assert (
        len(
            set(consortium.contract.judges(consortium.contract.status()))
            - {edge.account for edge in edges}
        )
        == replaced
    )
    consortium.contract.ask_for_scores(consortium.owner)
    assert consortium.contract.standing(consortium.contract.status()).best == best


def test_after_an_early_stop_one_edge_cannot_make_the_others_pay_for_rounds(consortium):
    federation, site = consortium.federation, binary(*hospital(consortium.rng, 50, 0))
    consent = federation.edges[0].tallies.state.consent
    consent.asked = replace(consent.asked, patience=1)
    against = dict.fromkeys(range(7), answer(site, False, None))
    consortium.score(against)
    consortium.train()
    status = federation.contract.status()
    assert all(edge.holds_back(status) for edge in consortium.tallies.edges)
    assert not any(edge.has_stopped for edge in federation.edges)
    consortium.tallies.scores(against)

    federation.contract.open_round(federation.edges[0].identity)
    federation.clients[0].fetch_model()
    federation.clients[0].submit(np.ones(5))
    skip_time(federation.node, 10 * status.seating.deadlines.upload)
    sent = len(federation.node.sent)
    settle(federation.edges)
    assert len(federation.node.sent) == sent
    federation.edges[1].prune()
    assert federation.edges[1].state.storage.uploads.list_keys() == [(3, "0")]
    consent.asked = replace(consent.asked, patience=2)
    settle(federation.edges)
    assert federation.contract.status().phase == Phase.ABORTED


def test_a_depth_that_is_raised_while_the_edges_run_holds_for_tallies_too(consortium):
    federation, tallies = consortium.federation, consortium.tallies
    consortium.train()
    for edge in federation.edges:
        edge.wait_for(Finality(50))
    consortium.contract.ask_for_scores(consortium.owner)
    status, answers = consortium.contract.status(), consortium.random_answers()
    for site, client in enumerate(tallies.clients):
        client.submit(FORM, lambda site=site: answers[site], status)
    settle(tallies.edges)
    assert consortium.contract.status().phase.running
    assert not consortium.opened

    for _ in range(3):
        mine(federation.node, 50)
        settle(tallies.edges)
    consortium.check_last(answers, range(7))


def made_up_sites(rng):
    return [
        statistics(rng.normal(60, 15, rows), rng.normal(2015, 3, rows), class_counts=(rows - 3, 3))
        for rows in rng.integers(20, 500, 7).tolist()
    ]


def test_the_schema_is_the_one_that_plain_sums_give_though_an_edge_lies(consortium):
    sites = made_up_sites(consortium.rng)
    make_a_liar(consortium.federation.edges[0])
    while isinstance(question := consortium.next_question(), Question):
        consortium.contract.ask(consortium.owner, question.subject, question.has_counts)
        assert consortium.tallies.clients[0].question(SURVEY, consortium.contract.status())
        consortium.tallies.play(question.form, dict(enumerate(map(question.answer, sites))))
    assert question == survey(sites)[0]
    assert (
        consortium.contract.standing(consortium.contract.status()).panel
        == consortium.contract.status().seating.clients
    )


def test_the_owner_can_put_no_question_of_its_own_and_none_twice(consortium):
    contract, sites = consortium.contract, made_up_sites(consortium.rng)
    answers = dict(enumerate(map(FIRST_QUESTION.answer, sites)))
    contract.ask(consortium.owner, b"\x02" * 32, True)
    with pytest.raises(Refusal, match="does not follow from the columns"):
        consortium.tallies.clients[0].question(SURVEY, contract.status())
    with pytest.raises(Refusal, match="stays out of tally 1"):
        consortium.tallies.clients[0].submit(
            FIRST_QUESTION.form, lambda: answers[0], contract.status()
        )
    with pytest.raises(Reverted, match="RoundInProgress"):
        contract.ask(consortium.owner, SURVEY.subject, False)
    assert consortium.tallies.play(FIRST_QUESTION.form, {}).phase == Phase.ABORTED

    # Nothing was opened, so this one may be repeated.
    for given, phase in (({0: answers[0]}, Phase.ABORTED), (answers, Phase.COMMITTED)):
        contract.ask(consortium.owner, SURVEY.subject, False)
        assert consortium.tallies.play(FIRST_QUESTION.form, given).phase == phase
    with pytest.raises(Reverted, match="AlreadyAnswered"):
        contract.ask(consortium.owner, SURVEY.subject, False)


def test_sums_that_other_edges_committed_lead_to_no_question(consortium):
    sites, contract = made_up_sites(consortium.rng), consortium.contract
    contract.ask(consortium.owner, SURVEY.subject, False)
    status = consortium.tallies.play(
        FIRST_QUESTION.form, dict(enumerate(map(FIRST_QUESTION.answer, sites)))
    )
    edges = tuple(
        replace(edge, account=bytes(19) + bytes([k])) for k, edge in enumerate(status.seating.edges)
    )
    known = replace(
        status, seating=replace(status.seating, edges=edges[:2] + status.seating.edges[2:])
    )
    with pytest.raises(Refusal, match="through other edges"):
        follow_survey(SURVEY, contract, known, bytes)


def test_new_contracts_take_over_the_panel_and_the_best_model(consortium):
    old, owner = consortium.federation.contract, consortium.owner
    consortium.score(consortium.random_answers())
    consortium.train()
    consortium.contract.ask_for_scores(owner)

    def successor(earlier):
        roster = RosterContract.deploy(old.node, owner, earlier.registry.membership(), "Spectral")
        roster.succeed(owner, earlier.address)
        earlier.registry.retire(owner, roster.address)
        return FederationContract.deploy_on(roster, owner, old._artifacts, 60)

    # Contracts without tallies in between would let the owner choose a second panel.
    last = successor(successor(old))
    with pytest.raises(Reverted, match="RoundInProgress"):
        last.deploy_tallies(owner)
    before = consortium.tallies.play(FORM, consortium.random_answers())
    new = last.deploy_tallies(owner)
    assert new.standing(new.status()) == consortium.contract.standing(before)
    assert new.status().round == before.round
    assert sorted(last.validations()) == [1, 2]
    with pytest.raises(Reverted, match="NothingToScore"):
        new.ask_for_scores(owner)
    with pytest.raises(Reverted, match="AlreadyServing"):
        last.deploy_tallies(owner)
    with pytest.raises(Reverted, match="BadMember"):
        last.lineage[1].registry.serve_tallies(owner, new.address)
