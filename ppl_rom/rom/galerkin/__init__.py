"""Galerkin projection: a program's own step, restricted to a basis.

`projection` ties the program to its draws. `exact` runs the full step on decoded states, and `fast` runs
reduced operators whose cost doesn't depend on the grid. `operators` builds those, and `checks` keeps them
only if they pass its checks.
"""
