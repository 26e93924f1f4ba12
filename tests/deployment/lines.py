"""TCP proxies on loopback, through which a test cuts, stalls or slows a party's connections."""

import asyncio
from contextlib import suppress

from fl_chain.network.loop import BackgroundLoop


class Line:
    """`mode` is open, down (refuses), silent (swallows) or slow. With `breaks_after`, each
    connection breaks once that many bytes have gone one way."""

    def __init__(self, target_port):
        self.target_port, self.mode, self.breaks_after = target_port, "open", None
        self.carried, self.writers = 0, set()

    async def start(self):
        self.server = await asyncio.start_server(self._join, "127.0.0.1", 0, limit=2**20)
        self.port = self.server.sockets[0].getsockname()[1]

    async def cut(self):
        for writer in list(self.writers):
            writer.transport.abort()

    async def _join(self, reader, writer):
        ends = {writer}
        with suppress(OSError, asyncio.CancelledError):
            if self.mode != "down":
                far_reader, far = await asyncio.open_connection(
                    "127.0.0.1", self.target_port, limit=2**20
                )
                ends.add(far)
                self.writers |= ends
                await asyncio.gather(self._carry(reader, far), self._carry(far_reader, writer))
        self.writers -= ends
        for end in ends:
            end.transport.abort()

    async def _carry(self, reader, writer):
        count = 0
        while data := await reader.read(2**15 if self.mode == "slow" else 2**20):
            while self.mode == "silent":
                await asyncio.sleep(0.05)
            if self.mode == "slow":
                await asyncio.sleep(0.05)
            count += len(data)
            if self.mode == "down" or count > (self.breaks_after or count):
                raise ConnectionError
            self.carried += len(data)
            writer.write(data)
            await writer.drain()
        writer.close()


class Switchboard:
    def __init__(self):
        self._loop, self.lines = BackgroundLoop(), {}

    def add(self, name, target_port):
        self.lines[name] = line = Line(target_port)
        self._loop.run(line.start())
        return line

    def cut(self, lines):
        for line in lines:
            self._loop.run(line.cut())

    def close(self):
        async def hang_up():
            for line in self.lines.values():
                line.server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self._loop.run(hang_up())
        self._loop.close()
