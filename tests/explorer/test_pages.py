"""The explorer in a real browser."""

import re
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

import fl_chain
from fl_chain.errors import Refusal
from fl_chain.explorer.server import FolderExplorer, LiveExplorer
from tests.explorer.chains import UPDATES, keys_of
from tests.explorer.conftest import MARKUP
from tests.promises.hostile import DeadEdge


@contextmanager
def exploring(*arguments):
    command = [Path(sys.executable).with_name("fl-chain"), "explore", *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0], process.stdout
        finally:
            process.terminate()


def test_from_the_overview_to_a_flagged_clients_transaction(page, recorded):
    attacker = recorded.attackers[0]
    with (
        exploring(recorded.folder) as (url, output),
        fl_chain.restore_chain(recorded.folder) as contract,
    ):
        log = contract.round_log(3)
        flag = next(
            e for e in log.events if e.name == "ClientFlagged" and e.args["client"] == attacker
        )
        receipt = contract.node.request("eth_getTransactionReceipt", flag.transaction)

        page.goto(url)
        expect(page.locator("#model")).to_have_text(contract.status().model_hash.hex())
        expect(page.locator("#gas")).to_have_text(f"{sum(r.gas for r in recorded.rounds):,}")
        expect(page.locator("#grid .flagged")).to_have_count(6)
        expect(page.locator(".figures")).to_contain_text(
            f"{recorded.accuracy:.2%} accuracy, the run's own"
        )
        expect(page.locator("main")).to_contain_text(
            "edge 3 was named for wrong shares in 3 rounds"
        )
        row = page.locator("#suspects tr", has_text=f"client {attacker}").first
        expect(row).to_contain_text(re.compile(r"3 of 3.*points against the others", re.DOTALL))

        row.get_by_text("round 3").click()
        weights = log.weights.integers
        for client, weight in enumerate(weights):
            figures = page.locator(f"#client-{client} .n").all_inner_texts()
            assert float(figures[0]) == pytest.approx(log.norms[client] / 1e18, rel=1e-5)
            assert figures[1] == f"{weight / sum(weights):.2%}"
        assert (
            page.locator("#distances title").first.text_content()
            == f"0 to 1: {log.distances(8)[0, 1]:.6g}"
        )
        expect(page.locator("#edges tr", has_text="disagreed")).to_contain_text("edge 3")

        page.locator(f"#client-{attacker}").get_by_role("link", name="flagged").click()
        expect(page.locator("#hash")).to_have_text(flag.transaction)
        expect(page.locator("#gas")).to_have_text(f"{int(receipt['gasUsed'], 16):,}")
        event = page.locator("[data-event=ClientFlagged]", has_text=f"client {attacker}").first
        expect(event.locator("[data-name=score]")).to_contain_text(str(flag.args["score"]))
        page.locator("#block").click()
        expect(page.locator("h1")).to_have_text(f"Block {int(receipt['blockNumber'], 16)}")

        assert "every event is as recorded" in output.readline()


def test_search_finds_rounds_members_hashes_and_events(page, recorded):
    with FolderExplorer(recorded.folder).serving(0) as url:
        page.goto(url + "/blocks")
        for query, heading in [
            ("2", "Round 2"),
            (" Client 4", "client 4"),
            ("owner", "owner"),
            (recorded.model_hash[:12].upper(), "Round 3"),
            ("round 99", "Not found"),
            (MARKUP, MARKUP),
            ("edgenamed", "edgenamed"),
        ]:
            page.get_by_label("Search").fill(query)
            page.keyboard.press("Enter")
            expect(page.locator("h1")).to_contain_text(heading)
        expect(page.locator("#transactions tr", has_text="challenge")).to_have_count(3)
        expect(page.locator(".brand")).to_contain_text(MARKUP)


@pytest.mark.parametrize("run", ["folder", "sealed", "keyless", "validated"])
def test_every_link_leads_to_a_page_and_no_other_host_may_read_one(request, run):
    with FolderExplorer(request.getfixturevalue(run)).serving(0) as url:
        seen, waiting = set(), {"/"}
        while waiting:
            seen.add(path := waiting.pop())
            with urllib.request.urlopen(url + path) as response:
                waiting |= set(re.findall(r'href="(/[^"#]*)', response.read().decode())) - seen
        assert len(seen) > 100
        with pytest.raises(urllib.error.HTTPError, match="403") as refusal:
            urllib.request.urlopen(urllib.request.Request(url, headers={"Host": "other.example"}))
        refusal.value.close()


def test_a_live_chain_is_followed_and_markup_in_a_name_is_text(page, rng):
    updates = rng.normal(1, 0.1, (6, 50))
    updates[2] *= 40
    with fl_chain.LocalFederation(clients=6) as federation:
        with exploring("--rpc", federation.node.url, "--contract", federation.address) as (url, _):
            page.goto(url)
            expect(page.locator("#models")).to_have_text("0")
            federation.aggregate(updates)
            for _ in range(300):
                if page.reload() and page.locator("#models").inner_text() == "1":
                    break
                page.wait_for_timeout(100)
            expect(page.locator("#suspects")).to_contain_text(re.compile(r"its norm is (39|40|41)"))

        names = {"0x" + federation.clients[2].identity.address.hex(): MARKUP}
        with LiveExplorer(federation.contract, names).serving(0) as url:
            page.goto(url)
            page.locator("#suspects").get_by_text(MARKUP).click()
            expect(page.locator("h1")).to_have_text(f"{MARKUP} (client 2)")
            expect(page.locator("img")).to_have_count(0)


def test_without_keys_a_sealed_run_shows_its_flags_and_no_figure(page, recorded_sealed, keyless):
    attacker = recorded_sealed.attackers[0]
    with FolderExplorer(keyless).serving(0) as url:
        page.goto(url)
        expect(page.locator("#sealing")).to_contain_text("Sealed.")
        expect(page.locator("#gas")).to_have_text(f"{sum(r.gas for r in recorded_sealed.rounds):,}")
        expect(page.locator("#grid .flagged")).to_have_count(6)
        expect(page.locator("#grid .sealed")).to_have_count(18)
        expect(page.locator("main")).to_contain_text("edge 3 was named for a wrong verdict")
        row = page.locator("#suspects tr", has_text=f"client {attacker}").first
        expect(row).to_contain_text("sealed")

        row.get_by_text("round 3").click()
        assert set(page.locator("#clients td.n").all_inner_texts()) == {"sealed", ""}
        expect(page.locator("#distances")).to_contain_text("sealed")
        expect(page.locator("svg")).to_have_count(0)
        page.locator(f"#client-{attacker}").get_by_role("link", name="flagged").click()
        expect(page.locator("[data-name=score]").first).to_contain_text("sealed")


def test_with_its_keys_a_sealed_run_shows_what_a_public_one_does(page, recorded, sealed):
    def shown(folder):
        with FolderExplorer(folder).serving(0) as url:
            page.goto(url)
            grid = page.locator("#grid td a").evaluate_all("cells => cells.map(c => c.title)")
            assert page.goto(url + "/round/3").headers["cache-control"] == "no-store"
            distances = page.locator("#distances title").all_text_contents()
            assert (len(grid), len(distances)) == (24, 56)
            return grid, distances, page.locator("#clients").inner_text()

    assert shown(recorded.folder) == shown(sealed)
    expect(page.locator("#sealing")).to_contain_text(re.compile("Unsealed.*3 of 3.*secret", re.S))


def test_a_page_says_why_its_key_is_missing_and_an_edges_words_are_text(page):
    class Rude(DeadEdge.Handler):
        def handle(self, caller, request):
            raise Refusal(MARKUP)

    with fl_chain.LocalFederation(clients=8, distances="sealed") as federation:
        federation.aggregate(UPDATES)
        for edge in federation.edges:
            edge.handler.__class__ = Rude
        with LiveExplorer(federation.contract, {}, keys_of(federation)).serving(0) as url:
            page.goto(url)
            page.locator("#sealing").get_by_text("Round 1").click()
            expect(page.locator("#withheld")).to_contain_text(f"edge 4: {MARKUP}")
            expect(page.locator("img")).to_have_count(0)
