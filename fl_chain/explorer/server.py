"""`fl-chain explore`: serves a history's pages on loopback, and keeps that history current."""

import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from aiohttp import web

from fl_chain.chain.archive import restore_chain
from fl_chain.chain.contract import FederationContract
from fl_chain.deployment.viewing import KeySource
from fl_chain.errors import ChainError, FlChainError, SetupError
from fl_chain.explorer.history import History
from fl_chain.explorer.ledger import ChainReader, Ledger
from fl_chain.explorer.pages import TEMPLATES, Missing, Moved, Pages
from fl_chain.explorer.sourcify import metadata_files
from fl_chain.explorer.tally_views import Stopping
from fl_chain.explorer.unsealing import KeysInFolder, Unsealer
from fl_chain.network.loop import BackgroundLoop
from fl_chain.runs import read_summary

_POLL_SECONDS = 2
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src data:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # an unsealed page must not stay on the browser's disk
}

Handler = Callable[[web.Request], Awaitable[web.Response]]


class Explorer:
    """A web server for `pages`, which a subclass may replace while it runs."""

    def __init__(self, pages: Pages) -> None:
        self.pages = pages

    @contextmanager
    def serving(self, port: int | None) -> Iterator[str]:
        """Serves on loopback, and yields the URL. Without a `port`, it takes 8000 if that is
        free."""
        loop = BackgroundLoop()
        try:
            runner = loop.run(self._start([8000, 0] if port is None else [port]))
            try:
                yield f"http://127.0.0.1:{runner.addresses[0][1]}"
            finally:
                loop.run(runner.cleanup())
        finally:
            loop.close()

    async def _start(self, ports: list[int]) -> web.AppRunner:
        routes: dict[str, Callable[[Pages, Mapping[str, str], int], str]] = {
            "/": lambda pages, _, page: pages.overview(page),
            "/round/{key}": lambda pages, given, _: pages.round(given["key"]),
            "/tally/{key}": lambda pages, given, _: pages.tally(given["key"]),
            "/tx/{key}": lambda pages, given, _: pages.transaction(given["key"]),
            "/transactions": lambda pages, _, page: pages.transactions(page),
            "/blocks": lambda pages, _, page: pages.blocks(page),
            "/block/{key}": lambda pages, given, page: pages.block(given["key"], page),
            "/address/{key}": lambda pages, given, page: pages.address(given["key"], page),
            "/search": lambda pages, given, page: pages.search(given.get("q", ""), page),
        }
        app = web.Application()
        app.add_routes(web.get(path, self._page(render)) for path, render in routes.items())
        app.add_routes(
            [web.get("/style.css", _style), web.get("/sourcify/{path:.*}", self._metadata)]
        )
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        for port in ports:
            try:
                await web.TCPSite(runner, "127.0.0.1", port).start()
            except OSError as error:
                failure = error.strerror
            else:
                return runner
        raise SetupError(f"cannot listen on port {port}: {failure}")

    def _page(self, render: Callable[[Pages, Mapping[str, str], int], str]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            # Another site's name that resolves to loopback must not read a consortium's pages.
            if request.url.host not in ("127.0.0.1", "localhost"):
                raise web.HTTPForbidden(text="the explorer answers only at 127.0.0.1")
            pages, page, status = self.pages, request.query.get("page", ""), 200
            try:
                number = max(int(page), 1) if page.isdecimal() and len(page) < 10 else 1
                html = render(pages, {**request.query, **request.match_info}, number)
            except Moved as moved:
                raise web.HTTPFound(str(moved)) from None
            except (Missing, FlChainError) as error:
                html, status = pages.render("missing", message=str(error)), 404
            return web.Response(
                text=html, status=status, content_type="text/html", headers=_HEADERS
            )

        return handle

    async def _metadata(self, request: web.Request) -> web.Response:
        path = metadata_files(self.pages.history).get(request.match_info["path"])
        shared = {"Access-Control-Allow-Origin": "*"}
        return web.Response(
            body=path and path.read_bytes(), status=200 if path else 404, headers=shared
        )


async def _style(_: web.Request) -> web.Response:
    return web.Response(body=(TEMPLATES / "style.css").read_bytes(), content_type="text/css")


class FolderExplorer(Explorer):
    """Explores a run folder. Its pages come from the folder at once; a replay then shows that a
    real chain agrees."""

    def __init__(self, folder: Path, rpc_port: int = 0) -> None:
        self._folder, self._rpc_port = folder, rpc_port
        self._note = "From the run's record of its chain, which is being replayed on Anvil."
        history = Unsealer(KeysInFolder.find(folder)).unseal(History(Ledger.of_folder(folder)))
        summary = read_summary(folder) or {}
        rounds, settings = summary.get("rounds", []), summary.get("settings", {})
        stopping = Stopping.of(settings.get("stop.patience"), settings.get("rounds"))
        known = (n for n in ("r2", "balanced_accuracy") for e in rounds if e.get(n) is not None)
        name = next(known, "accuracy")
        scores = {e["round"]: e[name] for e in rounds if isinstance(e.get(name), float)}
        title, name = folder.resolve().name, name.replace("_", " ")
        super().__init__(Pages(history, title, lambda: self._note, {}, scores, name, stopping))

    def keep_up(self) -> None:
        """Replays the chain on Anvil, notes whether it agrees, and blocks for ever to keep it
        up."""
        with ExitStack() as stack:
            try:
                url = stack.enter_context(restore_chain(self._folder, self._rpc_port)).node.url
                self._note = f"The run's chain is back at {url}, and every event is as recorded."
            except FlChainError as error:
                self._note = f"These pages are NOT confirmed by a replay: {error}"
            print(self._note, flush=True)
            threading.Event().wait()


class LiveExplorer(Explorer):
    """Explores a federation on a live chain. With `keys`, it unseals the rounds as they come."""

    def __init__(
        self, contract: FederationContract, names: Mapping[str, str], keys: KeySource | None = None
    ) -> None:
        self._reader, self._note = ChainReader(contract), "Following the chain: reload for news."
        self._unsealer = Unsealer(keys)
        history = self._unsealer.unseal(History(self._reader.read()))
        super().__init__(
            Pages(history, f"chain {contract.node.chain_id}", lambda: self._note, names)
        )

    def keep_up(self) -> None:
        """Polls the chain for ever, and rebuilds the pages when its transactions change, or a
        missing viewing key is to be asked for again."""
        following = self._note
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                ledger = self._reader.read()
                changed = ledger.transactions != self.pages.history.ledger.transactions
                if changed or self._unsealer.wants_to_retry:
                    self.pages = replace(self.pages, history=self._unsealer.unseal(History(ledger)))
                self._note = following
            except ChainError as outage:
                self._note = f"These pages may be behind: {outage}"
