"""Trace a program for one step of its data, and check that its steps can be taken one at a time."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from ppl_rom.device import jit
from ppl_rom.program.flat import Program
from ppl_rom.program.jaxpr.graph import Graph
from ppl_rom.program.likelihood.missing import check_gaps
from ppl_rom.program.markov import NotMarkovError
from ppl_rom.program.sites import Site
from ppl_rom.program.statespace import ChainArgs, StateSpace
from ppl_rom.samplers.checks.cross_check import is_linear
from ppl_rom.types import Model, PyTree

Rows = dict[str, np.ndarray]  # the arguments that run along time, with that axis first

_PROBE = 1009  # steps compared with the one-step form; a prime, so unlikely to be a parameter's size


class TracedStep:
    """A NumPyro program traced for one time step of data, so that a filter can apply it step by step.

    Raises ValueError if taking the steps one at a time would give another model than taking them together.

    Args:
        constants: the arguments that stay the same.
        example: one time step of the arguments that run along time.
        impute: whether a reading that feeds later steps gets a latent variable where it is missing.

    Attributes:
        readings: the observed site of each argument that may hold NaN for a missing reading.
    """

    def __init__(self, model: Model, constants: Mapping[str, object], example: Rows, impute: bool) -> None:
        self.model, self.constants, self._gaps = model, constants, set(example) if impute else set()
        try:
            inspect.signature(model).bind(**constants, **example)
        except TypeError as error:
            raise TypeError(
                f"The constants {list(constants)} and the data {list(example)} don't fit the model: {error}."
            ) from None
        floats = {name: row if row.dtype == np.bool_ else row.astype(float) for name, row in example.items()}
        try:  # as floats if possible, since a whole number may be followed by a fraction or a gap
            self._read(floats)
        except (TypeError, IndexError):
            self._read(example)
        self.readings = {
            name: site
            for site in self.space.sites
            for name in site.arguments
            if site.kind == "observed" and self.example[name].dtype.kind == "f"
        }

    def observes(self, row: Rows) -> bool:
        """True if the step whose data is `row` has any reading."""
        return not self.readings or any(not np.isnan(row[name]).all() for name in self.readings)

    @cached_property
    def linear(self) -> bool:
        """True if the state-space model is linear and Gaussian, given its static parameters."""
        discrete = any(site.discrete for site in self.space.sites)
        return not discrete and is_linear(self.space, self.space.args(self.example))

    @property
    def affine(self) -> bool:
        """True if the state-space model is linear and Gaussian, and has no static parameters."""
        return not self.space.parameter_dim and self.linear

    def over(self, rows: Rows) -> tuple[StateSpace, list[Site]]:
        """Return a state-space model that can evaluate the sites outside the scan for the data `rows`.

        Also returns all the sites, with their shapes for that many steps. The program is traced again only if
        a site outside the scan may have a time axis.
        """
        length = len(next(iter(rows.values())))
        if self.space.uses_length and length > 1:
            space = self._trace(rows)[1]
            return space, space.sites
        return self.space, [along_time(site, length) if site.in_scan else site for site in self.space.sites]

    def _trace(self, rows: Rows) -> tuple[Program, StateSpace]:
        """Trace the program as a state-space model of `rows`, or say why an Assimilator can't follow it."""
        try:
            program = Program(self.model, self.constants, rows, gaps=self._gaps)
            return program, StateSpace(program, rows)
        except NotMarkovError as reason:
            raise ValueError(f"An Assimilator can't follow this program, since {reason}.") from None
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                "The program looks at the values of its data. Use jax.numpy on them, and pass what stays the "
                "same as constants."
            ) from error

    def checked(self, given: Rows, length: int) -> Rows:
        """Check `length` steps of data, and cast them to the program's types. Readings left out are NaN."""
        unknown, lacking = given.keys() - self.example, self.example.keys() - given - self.readings.keys()
        if wrong := sorted(unknown | lacking):
            raise ValueError(f"Each step takes {list(self.example)}, but {wrong} is unknown or left out.")
        rows = {}
        for name, example in self.example.items():
            shape = (length, *example.shape[1:])
            values = given[name] if name in given else np.full(shape, np.nan)
            if values.shape != shape:
                raise ValueError(f"{name!r} has the shape {shape[1:]} at each step, not {values.shape[1:]}.")
            with np.errstate(over="ignore", invalid="ignore"):
                rows[name] = values.astype(example.dtype)
            if np.isinf(rows[name]).any():
                raise ValueError(f"{name!r} is infinite. Mark missing readings with NaN.")
            if example.dtype.kind != "f" and (rows[name] != values).any():
                raise ValueError(
                    f"{name!r} was first given as {example.dtype}, which can't hold these values."
                )
            if (site := self.readings.get(name)) and site.shape[1:] == shape[1:]:
                check_gaps(site.name, site.indivisible, values)
        return rows

    def _read(self, example: Rows) -> None:
        """Trace the program for `example`, and compare that with its trace for many steps of made-up data."""
        self.example, probe, rng = {}, {}, np.random.default_rng(0)
        for name, row in example.items():
            self.example[name] = row.astype(jax.dtypes.canonicalize_dtype(row.dtype))
            probe[name] = self.example[name].repeat(_PROBE, axis=0)
            if row.dtype.kind == "f":
                probe[name][:] = rng.uniform(1, 2, probe[name].shape)
        longer = self._trace(probe)[1]
        if used := longer.arguments_outside_rows():
            raise ValueError(
                f"The program uses {used} in another way than as the scan's inputs, so it can't take them "
                "one step at a time. Pass what stays the same as constants, and a reading of the first state "
                "as an argument of its own."
            )
        if longer.length != _PROBE:
            raise ValueError(f"Given {_PROBE} steps of data, the program's scan runs for {longer.length}.")
        self.program, self.space = self._trace(self.example)
        if longer.has_rows_without_data() or not self._agrees_with(longer, probe):
            raise ValueError(
                "The program's steps depend on the length of the data, on their place in it or on other "
                "steps' data, as with arange(len(y)) or diff(times). Pass such inputs as arguments."
            )

    def _agrees_with(self, longer: StateSpace, probe: Rows) -> bool:
        """True if the one-step program gives each step the same inputs as `longer`, a many-step trace, does.

        They are compared on the made-up data `probe`. The initial state and the step's code must match too.
        """

        def inputs(space: StateSpace, args: ChainArgs) -> PyTree:
            theta, first = (jnp.full(size, 0.3) for size in (space.parameter_dim, space.start_dim))
            return space.chain(theta, args).start(theta[:0], first)[:2], *space.inputs(theta, args)

        def both(probe: Rows, short: PyTree, long: PyTree) -> PyTree:
            def alone(row: Rows) -> PyTree:
                return inputs(self.space, ({name: value[None] for name, value in row.items()}, short))

            *shared, xs = jax.vmap(alone, out_axes=(None, None, 0))(probe)
            return (*shared, [x[:, 0] for x in xs]), inputs(longer, (probe, long))

        if longer.step_fingerprint != self.space.step_fingerprint:
            return False
        constants = self.space.args(probe)[1], longer.args(probe)[1]

        def build() -> tuple[Callable, bool]:
            graph = Graph.trace(both, probe, *constants).select()
            return jit(both), bool(graph.hasher.callbacks)

        compare, calls_python = longer.kernels.once("step by step", build)
        if calls_python:  # the user's own code gets no made-up data
            probe = {name: row.repeat(_PROBE, axis=0) for name, row in self.example.items()}
        results = jax.device_get(compare(probe, *constants))
        pairs = zip(*map(jax.tree.leaves, results), strict=True)
        return all(np.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True) for a, b in pairs)


def along_time(site: Site, length: int) -> Site:
    """Give a site of the one-step program a time axis of `length` steps, in place of any that it has."""
    timed = site.after_scan and site.shape[:1] == (1,)
    shape = site.shape[1:] if timed else site.shape
    return replace(site, in_scan=True, shape=(length, *shape))


def split_steps(rows: Rows) -> list[Rows]:
    """Split series into one `Rows` for each step, whose time axis has length 1."""
    length = len(next(iter(rows.values())))
    return [{name: values[t : t + 1] for name, values in rows.items()} for t in range(length)]
