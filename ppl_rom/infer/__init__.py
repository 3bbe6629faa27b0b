"""Samplers over what `program` gives, and `sample`, which runs them on each experiment."""
