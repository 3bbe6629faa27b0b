"""Transport maps for state-space models, at a cost linear in the number of time steps.

This subpackage works on densities and arrays, and knows nothing of probabilistic programs.
"""
