"""Trains and tests a linear classifier on one client's share of the digits."""

from functools import cache
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import train_test_split

app = ClientApp()


@cache
def share(index: int, count: int) -> Any:
    """A client's training images, test images, training labels and test labels."""
    images, labels = load_digits(return_X_y=True)
    return train_test_split(images[index::count] / 16, labels[index::count], random_state=0)


def own_share(context: Context) -> Any:
    return share(context.node_config["partition-id"], context.node_config["num-partitions"])


def classifier(message: Message, context: Context) -> SGDClassifier:
    rate = context.run_config["learning-rate"]
    model = SGDClassifier("log_loss", learning_rate="constant", eta0=rate)
    model.classes_ = np.arange(10)
    model.coef_, model.intercept_ = message.content["arrays"].to_numpy_ndarrays()
    return model


@app.train()
def train(message: Message, context: Context) -> Message:
    images, _, labels, _ = own_share(context)
    model = classifier(message, context).partial_fit(images, labels)
    arrays = ArrayRecord([model.coef_, model.intercept_])
    reply = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": len(labels)})})
    return Message(reply, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    _, images, _, labels = own_share(context)
    predicted = classifier(message, context).predict(images)
    metrics = {
        "accuracy": float(accuracy_score(labels, predicted)),
        "f1": float(f1_score(labels, predicted, average="macro")),
        "num-examples": len(labels),
    }
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
