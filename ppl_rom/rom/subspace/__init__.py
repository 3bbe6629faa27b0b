"""Reading the draws a tile at a time, into a subspace that holds their leading directions."""
