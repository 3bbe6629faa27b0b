"""Report what an `Assimilator` knows as InferenceData: check the draws, label them, and write them."""

import logging
import warnings
from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np
import xarray as xr

from ppl_rom.data.records import Records
from ppl_rom.memory import require_memory
from ppl_rom.online.agreement import differ
from ppl_rom.online.checkpoint import as_variable
from ppl_rom.online.engine import Engine, Lost
from ppl_rom.online.ladder import DEFAULT_DRAWS, GUIDE, Answer, Ladder
from ppl_rom.online.series import Rows, along_time
from ppl_rom.online.sites import SiteSampler
from ppl_rom.program.sites import Site
from ppl_rom.results import layout, write
from ppl_rom.results.labels import Labels, label_sites
from ppl_rom.results.layout import TIME
from ppl_rom.threads import one_blas_thread
from ppl_rom.types import Arrays, InferenceData

logger = logging.getLogger("ppl_rom")

_DRAWN = ("latent", "deterministic")  # the kinds of site that have draws


class Reporter:
    """Builds one of an `Assimilator`'s results, such as its filtered, smoothed or forecast draws.

    The draws come from the filter in use, or from `sample` if that filter fails its checks. The public
    methods are described in `Assimilator`.
    """

    def __init__(self, ladder: Ladder, draws: int, seed: int) -> None:
        self.ladder, self.draws, self.seed = ladder, draws, seed
        self.memory, self.stepper, self.space = ladder.memory, ladder.stepper, ladder.stepper.space

    def filtered(self) -> InferenceData:
        rows, times = self.memory.series(slice(-1, None)), np.array(self.memory.times[-1:])
        draw = partial(SiteSampler.smoothed, space=self.space, rows=rows)
        return self._report(draw, self._present(self.space.sites), rows, times)

    def parameters(self) -> InferenceData:
        if not self.space.parameter_dim:
            raise ValueError("The program's steps use no static parameter. `smoothed` has its first state.")
        sites = [site for site in self._present(self.space.sites) if not site.after_scan]
        draw = partial(SiteSampler.smoothed, space=self.space, rows=self.memory.rows[-1])
        return self._report(draw, sites, {}, None)

    def history(self) -> InferenceData:
        """Give InferenceData of the filtering distribution at every step. Parameters run along time too."""
        times = np.array(self.memory.times)

        def refuse() -> Answer:
            raise ValueError(
                "The filters failed their checks on this record, so its history would take a run of `sample` "
                "for each step. Ask for `filtered()` or `smoothed()`, or use method='transport' as a guide."
            )

        sites = [along_time(site, len(times)) for site in self._present(self.space.sites)]
        return self._report(SiteSampler.history, sites, self.memory.series(), times, refuse)

    def smoothed(self) -> InferenceData:
        rows = self.memory.series()
        space, sites = self.stepper.over(rows)
        draw = partial(SiteSampler.smoothed, space=space, rows=rows)
        return self._report(draw, sites, rows, np.array(self.memory.times))

    def forecast(self, rows: Rows, times: np.ndarray) -> InferenceData:
        space, sites = self.stepper.over(rows)
        draw = partial(SiteSampler.forecast, space=space, rows=rows)
        return self._report(draw, self._present(sites), rows, times, lambda: self._sample_ahead(rows))

    @one_blas_thread()
    def diagnostics(self) -> xr.Dataset:
        engine = self.ladder.engine
        figures = {
            "observed": [self.stepper.observes(row) for row in engine.rows],
            layout.LOG_EVIDENCE: engine.log_evidence[1:],
            **engine.figures(np.random.default_rng(self.seed)),
        }
        variables = {name: (TIME, values) for name, values in figures.items()}
        return xr.Dataset(variables, {TIME: np.array(self.memory.times)})

    def _present(self, sites: list[Site]) -> list[Site]:
        """Keep those of `sites` that can be evaluated without drawing the trajectory back to its start."""
        past = self.space.kernels.once("sites of the past", self.space.sites_needing_the_past)
        return [site for site in sites if site.name not in past]

    def _sample_ahead(self, rows: Rows) -> Answer:
        """Forecast by `sample`, on the data followed by the steps `rows` with their readings missing."""
        readings = self.stepper.readings
        in_scan = [site for site in self.space.sites if site.in_scan]
        weighing = [site for site in in_scan if site.kind not in _DRAWN]
        binding = [site.name for site in weighing if site not in readings.values()]
        # If a latent is masked or scaled, such sites are part of its transition and belong in the forecast.
        if binding and all(site.proper for site in in_scan):
            raise ValueError(
                f"The filters failed their checks, and `sample` can't forecast either, since {binding} "
                "can't be marked as missing. Write them as obs= sites of floats."
            )
        ahead = rows | {name: np.full_like(rows[name], np.nan) for name in readings}
        longer = {name: np.concatenate([past, ahead[name]]) for name, past in self.memory.series().items()}
        return self.ladder.sample(longer, self.draws, self.seed)

    def _report(
        self,
        draw: Callable[[SiteSampler], Arrays],
        sites: list[Site],
        rows: Rows,
        times: np.ndarray | None,
        resort: Callable[[], Answer] | None = None,
    ) -> InferenceData:
        """Draw `sites` for the steps at `times`, whose data is `rows`, and return them as InferenceData.

        If the filter fails its checks, the draws are the last steps of what the fallback `resort` gives,
        which by default is `sample` on all the data.
        """
        ladder, shapes = self.ladder, {site.name: site.shape for site in sites}
        if times is not None:
            size = sum(prod(site.shape) * site.dtype.itemsize for site in self.space.sites if site.in_scan)
            what = f"{self.draws:,} draws of {len(times):,} steps"
            require_memory(3 * self.draws * len(times) * size, what, "Ask for fewer draws.")

        @one_blas_thread()
        def draw_from(engine: Engine, count: int) -> Arrays:
            if engine.name == GUIDE:
                raise Lost("no filter passes its checks")
            rng = np.random.default_rng(self.seed)
            return draw(SiteSampler(engine, shapes, count, rng, self.stepper.affine))

        try:
            values = draw_from(ladder.engine, self.draws)
        except Lost as reason:
            logger.info("The Assimilator runs `sample` on its record, since %s.", reason)
            whole, log_evidence = resort() if resort else ladder.sampled(self.draws, self.seed)
            values = {name: _end(whole[name], shapes[name]) for name in shapes if name in whole}
            method, failure = "sample", ""
        else:
            method, log_evidence = ladder.engine.name, ladder.log_evidence
            failure = self._failed_check(values, draw_from) if ladder.needs_check else ""
        results = write.ExperimentResults({name: value[None] for name, value in values.items()})
        results.stats[layout.LOG_EVIDENCE] = np.asarray(log_evidence)
        attrs = {"method": f"online {method}"}
        if failure:
            advice = "Leave out method= and its options."
            attrs[layout.UNRELIABLE] = f"The draws of method={method!r} are unreliable: {failure}. {advice}"
            results.failed_checks.append(attrs[layout.UNRELIABLE])
            warnings.warn(attrs[layout.UNRELIABLE], stacklevel=4)

        # Observed arguments go to observed_data under their own names, and the others to constant_data.
        labels = label_report(ladder, sites, rows, times)
        for name in rows:
            if name in self.stepper.readings and name not in values:
                labels.observed[name], labels.attrs[name] = name, {}
                labels.dims[name] = tuple(map(str, labels.arguments[name].dims))
                results.observations[name] = rows[name]
        return write.to_inference_data([results], labels, attrs)

    def _failed_check(self, values: Arrays, draw_from: Callable[[Engine, int], Arrays]) -> str:
        """Compare the draws of a method that the user chose with those of the default method.

        Returns what is wrong, or an empty string if they agree.
        """
        default = self.ladder.default
        try:
            default.follow()
            reference = draw_from(default.engine, DEFAULT_DRAWS)
        except (Lost, ValueError, MemoryError) as reason:
            return f"the default can't confirm them ({str(reason).partition('. ')[0]})"
        names = [name for name in values if differ(values[name], reference[name])]
        return f"those of {names} differ from the default's, which passes its checks" if names else ""


def label_report(ladder: Ladder, sites: list[Site], rows: Rows, times: np.ndarray | None) -> Labels:
    """Find the dimensions, coordinates and attributes of `sites` and the data `rows`, at the `times`.

    Raises ValueError if the user's dims= is wrong.
    """
    memory = ladder.memory
    arguments = memory.labelled(rows)
    for name, value in memory.constants.items():
        if isinstance(value, xr.Variable | np.ndarray):
            arguments[name] = as_variable(name, value)
        elif isinstance(value, int | float | str):
            arguments[name] = xr.Variable((), value, {layout.STATIC: 1})

    # Labels for what this report leaves out are dropped. Those for unknown names stay, to be refused.
    unused = {*memory.constants, *memory.row_dims, *(site.name for site in ladder.stepper.space.sites)}
    unused -= {*arguments, *(site.name for site in sites)}
    unused |= {site.name for site in sites if site.kind == "observed"}

    def stated(part: str) -> dict:
        return {name: value for name, value in memory.settings[part].items() if name not in unused}

    data, steps = Records(arguments, {}, memory.labels.coords.copy(), {}), None
    if times is not None:
        data.coords[TIME], steps = (TIME, times, memory.time_attrs), len(times)
    for site in sites:
        if site.name in memory.labels.data_vars:
            step = memory.labels[site.name].variable
            time = {TIME: site.shape[0]} if site.in_scan else {}
            data.templates[site.name] = step.set_dims({**time, **step.sizes})
    drawn = [site for site in sites if site.kind in _DRAWN]
    return label_sites(drawn, steps, data, {}, stated("dims"), stated("attrs"))


def _end(draws: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Copy the last entries of each draw that fill `shape`: for a site along time, its last steps."""
    ends = (slice(-size, None) for size in shape)
    return draws[(slice(None), *ends)].copy()
