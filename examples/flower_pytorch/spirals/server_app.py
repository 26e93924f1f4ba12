"""Makes the first model, sends the learning rate, and tests each model on points of its own."""

from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from .task import network, scores, spirals

app = ServerApp()


def on_held_out_points(number: int, arrays: ArrayRecord) -> MetricRecord:
    return MetricRecord(scores(arrays.to_torch_state_dict(), *spirals(0, 1000)))


@app.main()
def main(grid: Grid, context: Context) -> None:
    FedAvg().start(
        grid,
        ArrayRecord(network().state_dict()),
        context.run_config["num-server-rounds"],
        train_config=ConfigRecord({"lr": context.run_config["learning-rate"]}),
        evaluate_fn=on_held_out_points,
    )
