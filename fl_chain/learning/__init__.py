"""Models, data and local training, on torch."""
