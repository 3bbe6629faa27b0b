"""Transport for Markov chains, at a cost linear in their length. It knows densities and arrays alone."""
