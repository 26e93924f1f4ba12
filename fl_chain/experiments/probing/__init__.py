"""`fl-chain leakage probe`: plays the probing attacks on simulated federations, and scores them."""
