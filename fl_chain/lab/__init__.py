"""Hostile behaviour, kept apart from the honest parties."""
