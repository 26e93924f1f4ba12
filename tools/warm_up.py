"""Fetches Anvil and MNIST and compiles the kernels, so that the first run starts at once."""

import numpy as np

from fl_chain import LocalFederation
from fl_chain.learning.data.idx import mnist_folder

if __name__ == "__main__":
    mnist_folder()
    with LocalFederation(clients=3) as federation:
        federation.aggregate(list(np.eye(3)))
