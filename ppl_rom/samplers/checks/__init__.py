"""Checks that apply to the draws of any sampler."""
