"""Turns users' tables, arrays and images into datasets, under one schema for all clients."""
