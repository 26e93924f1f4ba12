"""Attacks, and plaintext rules to compare with. They are kept apart from the honest parties'
code."""
