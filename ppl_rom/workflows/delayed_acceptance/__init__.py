"""`delayed_acceptance`: exact MCMC that explores with a cheap model."""
