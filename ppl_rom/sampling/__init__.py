"""`sample`: its plan, where the plan runs, and the results that it returns."""
