"""Attacks, and the plaintext rules to compare with. Kept apart from the honest parties."""
