"""Each sampler draws from the posterior of one experiment. They are built from shared parts."""
