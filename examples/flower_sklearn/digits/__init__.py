"""A Flower app that reads the digits that come with scikit-learn."""
