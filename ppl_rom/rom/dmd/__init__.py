"""Optimal low-rank dynamic mode decomposition (DMD): its closed form, its cut-off and its dynamics."""
