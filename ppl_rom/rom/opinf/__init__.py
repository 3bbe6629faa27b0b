"""Dynamics regressed on the draws: operator inference, and DMD with parameters, inputs or a constraint."""
