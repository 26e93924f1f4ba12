"""Noise on a client's inputs, set by how many nats of each example may get through."""
