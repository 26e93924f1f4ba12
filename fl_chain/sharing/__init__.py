"""Arithmetic on secret shares: numpy and numba, with no torch and no I/O."""
