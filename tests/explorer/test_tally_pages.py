"""Validation and tallies in the explorer, in a real browser."""

import json
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from fl_chain.explorer.audit import audit
from fl_chain.explorer.server import FolderExplorer, LiveExplorer
from fl_chain.tallies.validation import FORM
from tests.explorer.chains import history_of
from tests.explorer.conftest import MARKUP
from tests.explorer.tallied import answers, consortium, train
from tests.promises.test_tallies import FIRST_QUESTION, SURVEY, made_up_sites

pytestmark = pytest.mark.slow


def cells(row):
    return [text.strip() for text in row.locator("th, td").all_inner_texts()]


def test_a_sealed_run_shows_its_validation_without_a_key(page, hospitals, validated):
    with FolderExplorer(validated).serving(0) as url:
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto(url)
        expect(page.locator("#sealing")).to_contain_text("Sealed.")
        expect(page.locator("#gas")).to_have_text(f"{sum(r.gas for r in hospitals.rounds):,}")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        heads, *rows = map(cells, page.locator("#by-model tr").all())
        assert heads[:5] == [
            "model",
            "balanced accuracy",
            "average precision",
            "recall",
            "accuracy",
        ]
        for row, record in zip(rows[::-1], hospitals.rounds, strict=True):
            shown = [f"{name} {text}" for name, text in zip(heads[1:-2], row[1:-2], strict=True)]
            assert shown == record.validation.scores.shown()
            assert row[0] == f"{record.round}" + " best" * (record.round == hospitals.best_round)
            assert row[-2:] == [f"{record.threshold:.3g}", "pooled over 6 sites"]
        expect(page.locator("#validation circle")).to_have_count(1)
        expect(page.locator("#best")).to_contain_text(f"is {hospitals.best_threshold:.3g}.")
        expect(page.locator("#stop")).to_contain_text("the patience is 1. the run's own setting")
        expect(page.locator("#validation")).to_contain_text("edge 0 was named for wrong shares")

        page.locator("#best").get_by_role("link").click()
        expect(page.locator("h1")).to_contain_text(f"Round {hospitals.best_round}")
        best = hospitals.rounds[hospitals.best_round - 1].validation
        expect(page.locator("#scores")).to_have_text(", ".join(best.scores.shown()))
        expect(page.locator("[data-sites=answered] a")).to_have_count(6)

        page.goto(url + "/round/1")
        expect(page.locator("#edges")).not_to_contain_text("named")
        expect(page.locator("#validation")).to_contain_text("edge 0 voted for another result")
        page.locator("#validation").get_by_role("link", name="named").click()
        expect(page.locator("#part-of")).to_have_text("tally 1")
        expect(page.locator("[data-event=EdgeNamed] [data-name=round]")).to_contain_text("tally 1")
        for query, heading in (("Tally 2", "Tally 2"), ("tally 99", "Not found")):
            page.get_by_label("Search").fill(query)
            page.keyboard.press("Enter")
            expect(page.locator("h1")).to_contain_text(heading)


def test_a_live_chain_with_questions_absences_an_abort_and_markup_in_a_scores_name(page, rng):
    with consortium(8, own_score=MARKUP, distances="sealed") as (federation, tallies):
        registry, contract = federation.contract.registry, tallies.contract

        def amend(**changes):
            registry.amend(federation.owner, replace(registry.membership(), **changes))

        def shows_a_stop():
            with LiveExplorer(federation.contract, {}).serving(0) as url:
                page.goto(url)
                return page.locator("#stop").count() == 1

        now = registry.membership()  # client 7 takes seat 0
        amend(
            clients={id_: own for id_, own in now.clients.items() if id_},
            thresholds=replace(now.thresholds, clients=7, hostile=1),
            settings=json.dumps({"stop.patience": 1}).encode(),
        )
        contract.ask(federation.owner, SURVEY.subject, False)
        given = dict(enumerate(map(FIRST_QUESTION.answer, made_up_sites(rng)), 1))
        tallies.play(FIRST_QUESTION.form, given)
        assert not shows_a_stop()
        expect(page.locator("#questions")).to_contain_text("tally 1")

        train(federation)
        sent = len(federation.node.sent)
        tallies.scores(answers(range(1, 8)))
        gas = sum(int(own.receipt["gasUsed"], 16) for own in federation.node.sent[sent:])
        train(federation)
        tallies.scores(dict.fromkeys(range(8)) | answers([1, 2, 3]))
        assert not shows_a_stop()
        train(federation)
        contract.ask_for_scores(federation.owner)
        assert not shows_a_stop()
        assert cells(page.locator("#by-model tr").nth(1)) == ["3", "under way"]
        tallies.play(FORM, answers(range(1, 6), is_better=False) | {7: None})
        assert audit(history_of(federation)).mismatches == []

        with LiveExplorer(federation.contract, {}).serving(0) as url:
            page.goto(url)
            heads, third, second, first = map(cells, page.locator("#by-model tr").all())
            assert (first[0], first[heads.index(MARKUP)]) == ("1 best", "0.25")
            assert (first[-1], third[-1]) == ("pooled over 7 sites", "the middle of 5 sites")
            assert second == ["2", "aborted: too few sites answered"]
            expect(page.locator("#stop")).to_have_text(
                "Stopped early: 1 model followed the best, and the patience is 1."
            )
            expect(page.locator("img")).to_have_count(0)

            page.goto(url + "/round/1")
            expect(page.locator("#tally-gas")).to_have_text(f"{gas:,}")
            page.goto(url + "/round/2")
            expect(page.locator("#validation")).to_contain_text("aborted: too few sites answered")
            page.goto(url + "/round/3")
            expect(page.locator("#validation h2")).to_contain_text("tally 4")
            expect(page.locator("[data-sites^=declined]")).to_have_text("client 7")
            expect(page.locator("[data-sites=absent]")).to_have_text("client 6")
            page.locator("#validation").get_by_role("link", name="record").first.click()
            seat = page.locator("[data-event=ManifestRecorded]", has_text="0 = client 7")
            expect(seat.locator("[data-name=norm]")).to_have_text("1")  # and not "sealed"
            page.goto(url + "/round/1")
            expect(page.locator("#scores")).to_contain_text(f"{MARKUP} 0.25")
            page.locator("#validation").get_by_role("link", name="voteResult").last.click()
            expect(page.locator("[data-name=report]").first).to_contain_text(MARKUP)
            expect(page.locator("img")).to_have_count(0)

        amend(models=3)  # so it ran to its end
        assert not shows_a_stop()


def test_a_run_that_does_not_validate_shows_no_tallies(page, recorded):
    with FolderExplorer(recorded.folder).serving(0) as url:
        for path in ("/", "/round/1"):
            assert page.goto(url + path).ok
            expect(page.locator("#validation")).to_have_count(0)
        assert page.goto(url + "/tally/1").status == 404
