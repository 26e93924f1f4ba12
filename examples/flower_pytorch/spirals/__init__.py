"""A Flower app that tells three spirals apart with PyTorch."""
