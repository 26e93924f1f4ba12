"""Exact private sums over sites, and the two questions that are put to them. It does no I/O."""
