"""A BatchNorm network of your own, trained on MNIST while 3 of 10 clients flip their signs.

python examples/batchnorm_cnn.py [ROUNDS]
"""

import sys

from torch import nn

import fl_chain


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=2, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 5 * 5, 10),
    )


if __name__ == "__main__":
    data = fl_chain.load_data("mnist", clients=10)
    rounds = int(sys.argv[1]) if sys.argv[1:] else 5
    run = fl_chain.simulate(make_model, data, rounds=rounds, attack={"name": "sign-flip"})
    print(f"attackers {run.attackers}, flagged {run.rounds[-1].flagged}")
