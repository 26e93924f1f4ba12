"""Brings a stored federation back up: its chain on a new Anvil, and its parties as processes."""

import json

import tomlkit

import fl_chain
from tests.deployment.cluster import Programs


class Revived(Programs):
    """Works in `folder`, so give it a copy. `options` are each party's own on its command line."""

    def __init__(self, folder, options):
        super().__init__(folder)
        self.options = options
        self.contract = self._stack.enter_context(fl_chain.restore_chain(folder))
        table = tomlkit.parse(self.path.read_text())
        table["chain"]["rpc"] = self.contract.node.url
        for edge in table["edge"]:
            edge["url"] = self.reserve_url(edge["name"])
        self.path.write_text(tomlkit.dumps(table))
        self.edges, self.clients = ([m["name"] for m in table[role]] for role in ("edge", "client"))

    def restart(self, *names):
        """Returns once the edges among them listen."""
        for name in names:
            self.start(name, *self.options.get(name, ()))
        for name in set(names) & set(self.edges):
            self.await_log(name, "listens on")

    def report(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))

    def outcome(self, number):
        """Waits for a round to end, and gives its events."""
        self.wait(lambda status: status.round > number or not status.phase.running)
        return self.contract.round_log(number)


def manifests(log):
    """Each recorded manifest's hash, by seat."""
    return [digest.hex() for _, digest in sorted(log.manifest_hashes.items())]
