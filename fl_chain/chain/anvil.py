"""A private Anvil that lives as long as a `with` block."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fl_chain.assets import npm_modules
from fl_chain.errors import SetupError

# Blocks whose state stays readable. Unless told, Anvil writes every older state to disk, whole.
KEPT_STATES = 256
_START_SECONDS = 60
# Its input closes when this process ends in any way, even by SIGKILL; then it stops Anvil.
_WATCHDOG = "import os, sys; sys.stdin.read(); os.kill(int(sys.argv[1]), 15)"


@dataclass(frozen=True)
class Anvil:
    url: str
    pid: int


def anvil_binary() -> Path:
    """The path of Anvil's program, from the npm package for this platform."""
    for binary in npm_modules("anvil", "Anvil").glob("@foundry-rs/anvil-*/bin/anvil*"):
        return binary
    raise SetupError("npm has no Anvil for this platform: pass rpc=URL of a development chain")


@contextmanager
def run_anvil(*options: str, port: int = 0) -> Iterator[Anvil]:
    """Runs Anvil on loopback for the length of the block, with real chains' cap on a transaction's
    gas. It takes a free port unless given a `port`, which web pages may call too."""
    with tempfile.TemporaryDirectory(prefix="fl-chain-anvil-") as folder:
        log = Path(folder, "log")
        command = [str(anvil_binary()), "--port", str(port), "--host", "127.0.0.1"]
        command += [] if port else ["--no-cors"]
        command += ["--enable-tx-gas-limit", "--accounts", "1", "--cache-path", folder]
        command += ["--prune-history", str(KEPT_STATES), *options]
        with log.open("wb") as out:
            anvil = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=out, start_new_session=True
            )
        watch = [sys.executable, "-IS", "-c", _WATCHDOG, str(anvil.pid)]
        with anvil, subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as dog:
            try:
                yield Anvil(_wait_for_url(anvil, log), anvil.pid)
            finally:
                dog.kill()
                anvil.kill()


def _wait_for_url(anvil: "subprocess.Popen[bytes]", log: Path) -> str:
    deadline = time.monotonic() + _START_SECONDS
    while anvil.poll() is None and time.monotonic() < deadline:
        if found := re.search(rb"Listening on (\S+)\s", log.read_bytes()):
            return f"http://{found[1].decode()}"
        time.sleep(0.005)
    raise SetupError(f"Anvil did not start: {' '.join(log.read_text('utf-8').split())[-300:]}")
