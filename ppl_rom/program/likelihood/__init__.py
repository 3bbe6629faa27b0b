"""Log densities of a program's distributions, with their supports and with gaps in the readings."""
