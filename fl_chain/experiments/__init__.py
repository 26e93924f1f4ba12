"""Studies made of simulations: sweeps, the papers' tables, leakage and watermark removal."""
