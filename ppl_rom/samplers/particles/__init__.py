"""Particle filters and smoothers for programs with noisy dynamics."""
