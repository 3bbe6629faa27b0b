"""Online data assimilation: the `Assimilator`, the filters that it runs, and the file that it is saved in."""
