"""The Markov chain Monte Carlo moves from which samplers are built."""
