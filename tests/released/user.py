"""A user's own code, which each archive keeps a copy of: the modules that its model files fit, and
a script that trains one of them from Python."""

from collections import OrderedDict

from torch import nn

import fl_chain


def logistic(features, classes):
    return nn.Sequential(OrderedDict(output=nn.Linear(features, classes)))


def mlp(features, classes):
    hidden, output = nn.Linear(features, 128), nn.Linear(128, classes)
    return nn.Sequential(OrderedDict(hidden=hidden, activate=nn.ReLU(), output=output))


def network(features, classes):
    """Has each kind of tensor that a model file tells apart: trained, frozen, tied and buffers."""
    first, second, third = nn.Linear(features, 3), nn.Linear(3, 3), nn.Linear(3, 3)
    first.bias.requires_grad_(False)
    third.weight = second.weight
    return nn.Sequential(first, nn.BatchNorm1d(3), second, nn.ReLU(), third, nn.Linear(3, classes))


def train(**given):
    data = fl_chain.load_data("data/blobs.npz", clients=4)
    return fl_chain.simulate(lambda: network(4, 2), data, progress=False, **given)
