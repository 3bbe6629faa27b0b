"""Reading a NumPyro program as a density over one vector or as a state-space model, with missing data."""
