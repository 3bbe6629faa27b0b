"""KL, variance and error figures, from arrays alone."""
