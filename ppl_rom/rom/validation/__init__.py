"""Judging models on draws that they haven't seen: ranks, error bands and refinement."""
