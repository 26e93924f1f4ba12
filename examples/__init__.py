"""A package, so that the `examples` that Opacus installs does not hide it."""
