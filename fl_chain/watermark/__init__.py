"""Each owner's private mark in the global model: its key, its marking, and the proof of it."""
