"""Runs Flower's clients and apps as sites, with none of Flower's own runtime.

flwr is optional, so only `app_site`, `server` and `records` import it as they load.
"""

from fl_chain.learning.flower.site import FlowerSite

__all__ = ["FlowerSite"]
