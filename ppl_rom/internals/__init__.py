"""The only modules that may use what JAX and NumPyro do not promise to keep.

Each file covers one library, and has a test that fails, naming the internal, when a release changes one.
"""
