"""A user's tables and arrays as labelled experiments: their axes, their rows and their clock."""
