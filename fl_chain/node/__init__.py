"""The client and the edge: parties that hold their own secrets and follow the chain."""
