"""Adds noise to a client's inputs, so that at most κ nats of each example get through."""
