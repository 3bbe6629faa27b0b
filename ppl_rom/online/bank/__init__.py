"""Banks of filters: many filters run side by side, whose weights and disagreement show their error."""
