"""Fit a triangular map to a density or to samples: choose its terms, and solve for their coefficients."""
