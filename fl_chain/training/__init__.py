"""Builds what a client trains from its settings: the datasets, the model and the protections."""
