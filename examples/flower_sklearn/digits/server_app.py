"""Starts from a classifier whose weights are all zero."""

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    zeros = ArrayRecord([np.zeros((10, 64)), np.zeros(10)])
    FedAvg().start(grid, zeros, context.run_config["num-server-rounds"])
