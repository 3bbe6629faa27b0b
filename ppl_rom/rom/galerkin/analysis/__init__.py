"""Reading a program's step from its jaxpr: its carry, its integrator and its pointwise terms."""
