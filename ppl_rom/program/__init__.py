"""Reads a NumPyro program: its flat density, the Markov pieces of its scan, and its missing data."""
