"""The protocol's messages and each party's steps, as functions that do no I/O."""
