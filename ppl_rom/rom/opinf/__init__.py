"""Dynamics found by regression: operator inference, and DMD with parameters, inputs or a constraint."""
