"""Particle filters and smoothers for programs with noisy dynamics."""

from ppl_rom.samplers.particles.sampler import prepare_particles

__all__ = ["prepare_particles"]
