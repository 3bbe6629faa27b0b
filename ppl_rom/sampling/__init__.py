"""The function `sample`: it plans the work, runs it on threads or a cluster, and gathers the results."""
