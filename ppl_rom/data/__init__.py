"""Read the user's tables and arrays as labelled experiments, with their axes, their rows and their clock.

There is an entry for each caller: `records` for `sample`, `batches` for `Assimilator`, `trajectories` for
`build_rom`, and `snapshots` for the states that a ROM's methods take. They share these stages:

- `containers`, `frames` and `tables` take the numbers out of dicts, Datasets and pandas' tables.
- `axes` finds the time and experiment axes by `names` and labels, and `probe` by trying the model.
- `sensors` puts the other axes in one order, and `rows` gives each of the model's steps one row.
- `dates` knows the forms of time labels, `steps` the step between them, and `timeline` whether it is even.
- `joining` stacks a list of experiments, and pads the short ones; `padding` finds the NaN that others added.
"""
