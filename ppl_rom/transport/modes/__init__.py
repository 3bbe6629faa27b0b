"""The modes of a density, and the Gaussian (Laplace) fit at each."""
