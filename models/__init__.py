"""The gallery: plain NumPyro programs, each with a simulator or a loader for its records."""
