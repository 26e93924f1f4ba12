"""The attacks by which members of a federation question one site. docs/probes.md explains them."""
