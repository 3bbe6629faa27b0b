"""Galerkin projection: a program's own step, restricted to a basis.

`projection` ties the program to its draws, and `dynamics` is what a ROM then holds. It runs `full_step` on
decoded states, or a `fast_step` whose cost doesn't depend on the grid. `operators` builds fast steps, and one
is kept only if it passes `checks`.
"""
