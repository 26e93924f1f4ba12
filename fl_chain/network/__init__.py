"""Requests between parties over HTTP: their bytes, their signatures, and both ends of the line."""
