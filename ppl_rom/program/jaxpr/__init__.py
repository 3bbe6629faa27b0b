"""The one toolkit for traced functions: tracing, hashing, rewriting, evaluating and proving linearity."""
