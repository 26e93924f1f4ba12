"""A federation across machines: its keys, its public file, and the programs of its parties."""
