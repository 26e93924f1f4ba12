"""The contract's typed bindings, transactions, the embedded Anvil and a run's chain archive."""
