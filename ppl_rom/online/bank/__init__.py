"""Banks: many filters side by side, whose weights and disagreement show their error."""
