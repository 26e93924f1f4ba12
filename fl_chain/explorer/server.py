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
from fl_chain.errors import ChainError, FlChainError, SetupError
from fl_chain.explorer.history import History
from fl_chain.explorer.ledger import Follower, Ledger
from fl_chain.explorer.pages import TEMPLATES, Missing, Moved, Site
from fl_chain.explorer.sourcify import metadata_files
from fl_chain.network.loop import BackgroundLoop
from fl_chain.runs import read_summary

_POLL_SECONDS = 2
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src data:",
    "X-Content-Type-Options": "nosniff",
}

Handler = Callable[[web.Request], Awaitable[web.Response]]


class Explorer:
    def __init__(self, site: Site) -> None:
        self.site = site

    @contextmanager
    def serving(self, port: int | None) -> Iterator[str]:
        """Yields its address. Without a `port`, 8000 if that is free."""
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
        pages: dict[str, Callable[[Site, Mapping[str, str], int], str]] = {
            "/": lambda site, _, page: site.overview(page),
            "/round/{key}": lambda site, given, _: site.round(given["key"]),
            "/tx/{key}": lambda site, given, _: site.transaction(given["key"]),
            "/transactions": lambda site, _, page: site.transactions(page),
            "/blocks": lambda site, _, page: site.blocks(page),
            "/block/{key}": lambda site, given, page: site.block(given["key"], page),
            "/address/{key}": lambda site, given, page: site.address(given["key"], page),
            "/search": lambda site, given, page: site.search(given.get("q", ""), page),
        }
        app = web.Application()
        app.add_routes(web.get(path, self._page(render)) for path, render in pages.items())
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

    def _page(self, render: Callable[[Site, Mapping[str, str], int], str]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            # Another site's name that resolves to loopback must not read a consortium's pages.
            if request.url.host not in ("127.0.0.1", "localhost"):
                raise web.HTTPForbidden(text="the explorer answers only at 127.0.0.1")
            site, page, status = self.site, request.query.get("page", ""), 200
            try:
                number = max(int(page), 1) if page.isdecimal() and len(page) < 10 else 1
                html = render(site, {**request.query, **request.match_info}, number)
            except Moved as moved:
                raise web.HTTPFound(str(moved)) from None
            except (Missing, FlChainError) as error:
                html, status = site.render("missing", message=str(error)), 404
            return web.Response(
                text=html, status=status, content_type="text/html", headers=_HEADERS
            )

        return handle

    async def _metadata(self, request: web.Request) -> web.Response:
        path = metadata_files(self.site.history).get(request.match_info["path"])
        shared = {"Access-Control-Allow-Origin": "*"}
        return web.Response(
            body=path and path.read_bytes(), status=200 if path else 404, headers=shared
        )


async def _style(_: web.Request) -> web.Response:
    return web.Response(body=(TEMPLATES / "style.css").read_bytes(), content_type="text/css")


class FolderExplorer(Explorer):
    """Its pages come from the folder at once; the replay then shows that a real chain agrees."""

    def __init__(self, folder: Path, rpc_port: int = 0) -> None:
        self._folder, self._rpc_port = folder, rpc_port
        self._note = "From the run's record of its chain, which is being replayed on Anvil."
        history, rounds = (
            History(Ledger.of_folder(folder)),
            (read_summary(folder) or {}).get("rounds", []),
        )
        name = "r2" if any(entry.get("r2") is not None for entry in rounds) else "accuracy"
        scores = {e["round"]: e[name] for e in rounds if isinstance(e.get(name), float)}
        title = folder.resolve().name
        super().__init__(Site(history, title, lambda: self._note, scores=scores, score_name=name))

    def keep_up(self) -> None:
        with ExitStack() as stack:
            try:
                url = stack.enter_context(restore_chain(self._folder, self._rpc_port)).node.url
                self._note = f"The run's chain is back at {url}, and every event is as recorded."
            except FlChainError as error:
                self._note = f"These pages are NOT confirmed by a replay: {error}"
            print(self._note, flush=True)
            threading.Event().wait()


class LiveExplorer(Explorer):
    def __init__(self, contract: FederationContract, names: Mapping[str, str]) -> None:
        self._follower, self._note = Follower(contract), "Following the chain: reload for news."
        history = History(self._follower.read())
        super().__init__(
            Site(history, f"chain {contract.node.chain_id}", lambda: self._note, names)
        )

    def keep_up(self) -> None:
        following = self._note
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                if (ledger := self._follower.read()).records != self.site.history.ledger.records:
                    self.site = replace(self.site, history=History(ledger))
                self._note = following
            except ChainError as outage:
                self._note = f"These pages may be behind: {outage}"
