"""Whole federations on one machine, made of the same client and edge that a deployment runs."""
