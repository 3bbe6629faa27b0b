"""Finding a subspace that holds the draws' leading POD modes, while reading them one block at a time."""
