"""`Assimilator`, its filters and its file."""
