"""Reads the pages of a real `fl-chain explore` process."""

import os
import re
import signal
import time
import urllib.request
from contextlib import contextmanager


class Explorer:
    def __init__(self, programs):
        self._programs = programs
        self.url = self.printed(r"http://127\.0\.0\.1:\d+")

    def printed(self, pattern, seconds=90):
        """Waits for the process to print this, and gives what matched."""
        deadline, lines = time.monotonic() + seconds, self._programs.logs["explore"]
        _, reader = self._programs.processes["explore"]
        while True:
            ended = not reader.is_alive() or time.monotonic() > deadline
            if found := re.search(pattern, "\n".join(lines)):
                return found[0]
            assert not ended, lines
            time.sleep(0.02)

    def page(self, path):
        """Without its header, whose search box names an event on every page."""
        with urllib.request.urlopen(self.url + path, timeout=60) as response:
            return response.read().decode().rpartition("</header>")[2]


@contextmanager
def exploring(programs, target):
    programs.logs.pop("explore", None)
    programs.spawn("explore", ["explore", target, "--port", "0"])
    yield Explorer(programs)
    os.kill(programs.pid("explore"), signal.SIGINT)  # so that it removes its Anvil's folder
    programs.finish("explore", 5)
