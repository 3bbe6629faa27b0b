"""The toolkit for jaxprs, JAX's graphs of operations: trace, hash, evaluate, rewrite and prove linear."""
