"""What deploy.sh needs in place of a real chain and real hosts."""

import json
import signal
import socket
import sys
from pathlib import Path

if __name__ == "__main__":
    command, *keys = sys.argv[1:]
    if command == "port":
        with socket.create_server(("127.0.0.1", 0)) as free:
            print(free.getsockname()[1])
    elif command == "start":
        from fl_chain.chain.anvil import run_anvil

        with run_anvil() as anvil:
            print(anvil.url, flush=True)
            signal.pause()
    else:
        from fl_chain.chain.development import fund
        from fl_chain.chain.node import Node, from_hex
        from fl_chain.protocol.parameters import Address

        node = Node(Path("chain.url").read_text().strip())
        for key in keys:
            fund(node, Address(from_hex(json.loads(Path(key).read_text())["address"])))
