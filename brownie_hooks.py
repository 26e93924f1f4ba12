"""Imported by brownie before it compiles: points it at this checkout's solc and chains."""

import json
import os
import shutil
import socket
import warnings
from pathlib import Path

from brownie._config import CONFIG

from fl_chain.chain.anvil import KEPT_STATES, anvil_binary
from fl_chain.chain.node import TRANSACTION_GAS_CAP

ROOT = Path(__file__).parent


def _network(name: str, command: str, **settings: object) -> None:
    # Brownie attaches to whatever listens on its port, so never give it a shared one.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    CONFIG.networks[name] = {
        "id": name,
        "name": name,
        "cmd": command,
        "host": "http://127.0.0.1",
        "timeout": 120,
        "cmd_settings": {"port": port, "gas_limit": TRANSACTION_GAS_CAP, **settings},
    }


def _drop_stale_build() -> None:
    # Brownie cannot load a build from before one of its sources was removed.
    built = (json.loads(path.read_bytes()) for path in ROOT.glob("build/contracts/*.json"))
    if not all((ROOT / contract["sourcePath"]).exists() for contract in built):
        shutil.rmtree(ROOT / "build" / "contracts")


_drop_stale_build()
# Brownie trips its own warning each time that it connects.
warnings.filterwarnings("ignore", r"rpc\.\w+ should not be called directly")
os.environ["SOLCX_BINARY_PATH"] = str(ROOT / "tools")
os.environ["PATH"] = os.pathsep.join(
    [str(anvil_binary().parent), str(ROOT / "node_modules" / ".bin"), os.environ["PATH"]]
)
_network("development", f"anvil --prune-history {KEPT_STATES}")
_network("ganache", "ganache --logging.quiet", evm_version="shanghai")
