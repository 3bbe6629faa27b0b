"""`learn_prior`: fitting a program's `numpyro.param` sites by expectation maximisation."""
