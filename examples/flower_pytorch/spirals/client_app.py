"""Trains and tests on one client's points."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from .task import network, scores, spirals

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    points, arms = spirals(100 + int(context.node_config["partition-id"]))
    net = network()
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(net.parameters(), lr=message.content["config"]["lr"])
    for _ in range(context.run_config["local-epochs"]):
        for batch in torch.randperm(len(arms)).chunk(10):
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(net(points[batch]), arms[batch])
            torch.autograd.backward(loss)
            optimiser.step()
    size = MetricRecord({"num-examples": len(arms)})
    reply = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": size})
    return Message(reply, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    points, arms = spirals(10_000 + int(context.node_config["partition-id"]), 100)
    own = scores(message.content["arrays"].to_torch_state_dict(), points, arms)
    metrics = MetricRecord({**own, "num-examples": len(arms)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
