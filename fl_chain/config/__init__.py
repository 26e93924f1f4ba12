"""The settings that simulations and deployments share, and how they are read and checked."""
