"""Says which tests are slow, and has a parallel run begin with those.

With `--numprocesses`, brownie's plugin compiles once, before any worker starts. Each worker then
loads that build, starts a chain of its own, and takes a whole file whenever it runs out of work.
"""

import socket
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# Folders and files, roughly the longest first. A single test takes `@pytest.mark.slow` instead.
SLOW = (
    "test_readme.py",
    "deployment/test_deployment.py",
    "installed",
    "deployment/test_whole_job.py",
    "simulation/test_commands.py",
    "released",
    "simulation/test_lab_runs.py",
    "watermark/test_watermarks.py",
    "deployment/test_network.py",
    "deployment/test_consent.py",
    "deployment/test_upgrade.py",
    "contracts/test_verdicts.py",
    "promises/test_exact.py",
    "promises/test_live.py",
    "promises/test_tallies.py",
    "privacy/test_deployed_clients.py",
    "explorer/test_pages.py",
    "explorer/test_verdicts.py",
    "contracts/test_succession.py",
    "simulation/test_resume.py",
    "simulation/test_probe_command.py",
    "lab/test_statistics_pull.py",
    "contracts/test_sealed_invariants.py",
)


def rank(item):
    """Its place in `SLOW`, or one past the end."""
    places = (n for n, path in enumerate(SLOW) if item.path.is_relative_to(TESTS / path))
    return next(places, len(SLOW))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if rank(item) < len(SLOW):
            item.add_marker(pytest.mark.slow)
    if hasattr(config, "workerinput"):
        long_files = {item.path for item in items if item.get_closest_marker("slow")}
        items.sort(key=lambda item: (rank(item), item.path not in long_files))


@pytest.hookimpl(tryfirst=True)  # before brownie's plugin notes which contracts there are
def pytest_configure(config):
    """Brownie deletes unused libraries from its build at the first load after it has compiled. Do
    that here, or the workers would race to, and the run would fail as their builds differ."""
    if config.getoption("numprocesses") and "brownie_hooks" in sys.modules:
        from brownie.project import get_loaded_projects

        for project in get_loaded_projects():
            project.close()
            project.load()


def pytest_sessionstart(session):
    """Brownie adds each worker's number to the free port that brownie_hooks.py found, and would
    attach to whatever listens there. So find a free one again."""
    if hasattr(session.config, "workerinput") and "brownie_hooks" in sys.modules:
        from brownie._config import CONFIG

        network = CONFIG.networks[CONFIG.argv["network"] or "development"]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            network["cmd_settings"]["port"] = probe.getsockname()[1]
