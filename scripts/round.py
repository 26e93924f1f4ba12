"""Trains 20 clients on MNIST, 6 of them poisoners, through brownie's chain and build.

Settings, and the run folder, follow the function's name:

    brownie run scripts/round.py main rounds=5 rule=mean out=runs/fedavg
"""

from pathlib import Path
from typing import cast

from brownie.network.web3 import web3
from web3 import HTTPProvider

from fl_chain.cli.common import one_line_errors
from fl_chain.runs import fresh_path
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.simulation.training_run import Options, simulate_from

BUILD = Path(__file__).parent.parent / "build" / "contracts"


def main(*arguments: str) -> None:
    folders = [Path(a.removeprefix("out=")) for a in arguments if a.startswith("out=")]
    assignments = [a for a in arguments if not a.startswith("out=")]
    rpc = cast(HTTPProvider, web3.provider).endpoint_uri
    with one_line_errors():
        settings = SimulationSettings.load(None, ["attack.name=label-flip", *assignments])
        out = folders[-1] if folders else fresh_path()
        simulate_from(settings, Options(out, rpc=rpc, artifacts=BUILD))
