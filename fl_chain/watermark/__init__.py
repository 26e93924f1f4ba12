"""Lets a client put a secret watermark in the global model, and later prove that it is there."""
