"""Optimal low-rank DMD: its closed form, its cut-off and its dynamics."""
