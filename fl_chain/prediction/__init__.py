"""Uses a trained model on new examples: `fl-chain predict`, `predict` and `Run.predict`."""
