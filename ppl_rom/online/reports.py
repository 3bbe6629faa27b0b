"""An `Assimilator`'s memory, read as InferenceData."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import jax
import numpy as np
import xarray as xr

from ppl_rom.device import jit
from ppl_rom.memory import require_memory
from ppl_rom.online.checkpoint import Memory, as_variable
from ppl_rom.online.filters import Runner, Stretch
from ppl_rom.online.series import Rows, Stepper
from ppl_rom.program.sites import Site
from ppl_rom.results import layout, write
from ppl_rom.results.labels import Labels, make_labels
from ppl_rom.results.layout import TIME
from ppl_rom.threads import one_blas_thread

Arrays = dict[str, np.ndarray]


class Reporter:
    def __init__(self, stepper: Stepper, runner: Runner, memory: Memory) -> None:
        self.stepper, self.runner, self.space = stepper, runner, stepper.space
        self._need_past = self.space.sites_needing_the_past()
        self._labels(memory, self.space.sites, stepper.example, np.arange(1))  # refuses wrong dims= early

    def filtered(self, memory: Memory, draws: int, history: bool, rng: np.random.Generator) -> Any:
        steps = range(len(memory.rows))[slice(None) if history else slice(-1, None)]
        self._check_memory(draws, len(steps))
        sites = [site for site in self.space.sites if site.name not in self._need_past]
        each = [self._last_step(memory, t, draws, rng) for t in steps]
        values = each[0]
        if history:
            timed = {site.name: site.after_scan and site.shape[:1] == (1,) for site in sites}
            values = {
                name: np.concatenate(
                    [one.pop(name) if timed[name] else one.pop(name)[:, None] for one in each], 1
                )
                for name in list(values)
            }
            sites = [
                replace(site, in_scan=True, shape=(len(steps), *site.shape[timed[site.name] :]))
                if site.in_scan or site.name in values
                else site
                for site in sites
            ]
        window = slice(steps[0], None)
        return self._write(memory, values, sites, memory.series(window), np.array(memory.times[window]))

    def parameters(self, memory: Memory, draws: int, rng: np.random.Generator) -> Any:
        if not self.space.parameter_dim:
            raise ValueError("The program's steps use no static parameter. `smoothed` has its first state.")
        sites = [s for s in self.space.sites if not s.after_scan and s.name not in self._need_past]
        values = self._last_step(memory, len(memory.rows) - 1, draws, rng)
        return self._write(
            memory, {s.name: values[s.name] for s in sites if s.name in values}, sites, {}, None
        )

    def smoothed(self, memory: Memory, draws: int, rng: np.random.Generator) -> Any:
        self._check_memory(draws, len(memory.rows))
        rows = memory.series()
        values, sites = self._sites(self.runner.past, memory.records, rows, draws, rng)
        return self._write(memory, values, sites, rows, np.array(memory.times))

    def forecast(self, memory: Memory, rows: Rows, times: Any, draws: int, rng: np.random.Generator) -> Any:
        self._check_memory(draws, _length(rows))
        values, sites = self._sites(self.runner.future, memory.records[-1], rows, draws, rng)
        values = {name: value for name, value in values.items() if name not in self._need_past}
        return self._write(memory, values, sites, rows, times)

    def _last_step(self, memory: Memory, t: int, draws: int, rng: np.random.Generator) -> Arrays:
        values, _ = self._sites(
            self.runner.past, memory.records[max(t - 1, 0) : t + 2], memory.rows[t], draws, rng
        )
        return {name: value for name, value in values.items() if name not in self._need_past}

    def _sites(
        self, draw: Callable[..., Stretch], records: Any, rows: Rows, draws: int, rng: np.random.Generator
    ) -> tuple[Arrays, list[Site]]:
        """The sites' values over the steps of `rows`, and their descriptions."""
        length = _length(rows)
        steps = [{name: values[t : t + 1] for name, values in rows.items()} for t in range(length)]
        with one_blas_thread():
            stretch = _valid_draws(draw(records, list(map(self.space.args, steps)), draws, rng), rng)
        inner: dict[str, Any] = stretch.steps | {"values": {}}
        if self.space.uses_length and length > 1:
            space = self.stepper.space_for(rows)
            sites = space.sites
        else:  # the sites outside the scan are those of any one step's program
            space, sites, rows = self.space, self.stepper.sites_for(length), steps[-1]
            inner = jax.tree.map(lambda leaf: leaf[:, -1:], inner)
            stretch = stretch._replace(noise=stretch.noise[:, -1:])
        along = space.kernels.setdefault("sites", jit(jax.vmap(space.sites_along, (0, 0, 0, 0, 0, None))))
        outside = along(stretch.theta, stretch.first, stretch.noise, stretch.last, inner, space.args(rows))
        return jax.tree.map(np.array, outside["values"]) | stretch.steps["values"], sites

    def _check_memory(self, draws: int, length: int) -> None:
        size = sum(prod(site.shape) * site.dtype.itemsize for site in self.space.sites if site.in_scan)
        require_memory(
            3 * draws * length * size, f"{draws:,} draws of {length:,} steps", "Ask for fewer draws."
        )

    def _labels(self, memory: Memory, sites: Sequence[Site], rows: Rows, times: Any) -> Labels:
        arguments = {
            name: xr.Variable(memory.row_dims[name], values, memory.row_attrs[name])
            for name, values in rows.items()
        }
        for name, value in memory.constants.items():
            if isinstance(value, xr.Variable | np.ndarray):
                arguments[name] = as_variable(name, value)
            elif isinstance(value, int | float | str):
                arguments[name] = xr.Variable((), value, {layout.STATIC: 1})
        known = {*arguments, *(site.name for site in sites)}
        whole = {*memory.constants, *memory.row_dims, *(site.name for site in self.space.sites)}
        dims, attrs = (
            {
                name: value
                for name, value in memory.settings[part].items()
                if name in known or name not in whole
            }
            for part in ("dims", "attrs")
        )
        templates = {
            site.name: memory.labels[site.name].variable
            for site in sites
            if site.name in memory.labels.data_vars
        }
        for site in sites:
            if site.in_scan and site.name in templates:
                templates[site.name] = templates[site.name].set_dims(
                    {TIME: site.shape[0], **templates[site.name].sizes}
                )
        return make_labels(
            [site for site in sites if site.kind in ("latent", "deterministic")],
            None if times is None else len(times),
            arguments,
            {},
            dims={name: value for name, value in dims.items() if name not in self._readings(sites)},
            coords=memory.labels.coords.assign(
                {} if times is None else {TIME: (TIME, times, memory.time_attrs)}
            ),
            attrs={name: value for name, value in attrs.items() if name not in self._readings(sites)},
            templates=templates,
            lengths=None,
        )

    @staticmethod
    def _readings(sites: Sequence[Site]) -> set[str]:
        return {site.name for site in sites if site.kind == "observed"}

    def _write(self, memory: Memory, values: Arrays, sites: Sequence[Site], rows: Rows, times: Any) -> Any:
        """Observed arguments go to ``observed_data`` under their own names, others to ``constant_data``."""
        labels = self._labels(memory, sites, rows, times)
        observed = {
            name: labels.arguments[name]
            for name in rows
            if name in self.stepper.readings and name not in values
        }
        labels = replace(
            labels,
            observed={name: name for name in observed},
            dims=labels.dims | {name: tuple(map(str, value.dims)) for name, value in observed.items()},
            attrs=labels.attrs | {name: {} for name in observed},
        )
        record = write.Record(
            posterior={name: value[None] for name, value in values.items()},
            log_likelihood={},
            observations={name: value.values for name, value in observed.items()},
            stats={layout.LOG_EVIDENCE: np.asarray(np.sum(memory.log_evidence))},
            particles={},
            prior={},
        )
        return write.to_inference_data([record], labels, {"method": f"online {memory.settings['method']}"})


def _length(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def _valid_draws(stretch: Stretch, rng: np.random.Generator) -> Stretch:
    """An approximate filter may reach where the model isn't defined. Such draws are replaced by others."""
    valid = np.flatnonzero(stretch.valid)
    if len(valid) == len(stretch.valid):
        return stretch
    if len(valid) < 0.9 * len(stretch.valid):
        raise ValueError(
            f"The model isn't finite for {1 - stretch.valid.mean():.0%} of the draws. If a state must stay "
            "positive, let the scan carry its logarithm; or use `sample`."
        )
    picks = np.where(stretch.valid, np.arange(len(stretch.valid)), rng.choice(valid, len(stretch.valid)))
    return jax.tree.map(lambda leaf: leaf[picks], stretch)
