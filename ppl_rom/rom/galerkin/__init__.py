"""A program's own step on a basis: exactly, or as operators whose cost doesn't depend on the grid."""
