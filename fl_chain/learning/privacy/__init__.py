"""Differential privacy for a site's examples, by DP-SGD: see docs/differential-privacy.md."""
