"""Trains 20 clients on MNIST, 6 of them poisoners, through brownie's chain and build.

Settings follow the function's name: brownie run scripts/round.py main rounds=5 rule=mean
"""

from pathlib import Path
from typing import cast

from brownie.network.web3 import web3
from web3 import HTTPProvider

from fl_chain.cli import one_line_errors
from fl_chain.simulation.settings import Settings
from fl_chain.simulation.training_run import simulate_from

BUILD = Path(__file__).parent.parent / "build" / "contracts"


def main(*assignments: str) -> None:
    with one_line_errors():
        settings = Settings.load(None, ["attack.name=label-flip", *assignments])
        simulate_from(settings, rpc=cast(HTTPProvider, web3.provider).endpoint_uri, artifacts=BUILD)
