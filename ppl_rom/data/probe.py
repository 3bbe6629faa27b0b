"""Find how the data's axes must be arranged by trying the model on them.

Names settle most cases: see `axes`. For the rest the program is traced, without compiling, on each possible
arrangement, and the data is rearranged only if just one of them fits.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import permutations
from math import prod
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from numpyro import handlers

from ppl_rom.data import axes
from ppl_rom.data.arguments import Arguments
from ppl_rom.data.containers import jax_dtype
from ppl_rom.data.names import EXPERIMENT, TIME
from ppl_rom.internals.of_numpyro import Message
from ppl_rom.program.sites import find_sites
from ppl_rom.types import Model, PyTree

_MOST_PERMUTED = 4  # dimensions besides time whose every order is tried

DimOrder: TypeAlias = dict[str, tuple[Hashable, ...]]  # each array's dims, within one experiment


class Use(NamedTuple):
    """What tracing a program showed: its number of time steps, and which arguments it observes."""

    steps: int | None  # of the scan that observes, if there is one
    readings: Collection[str]  # the arguments that it observes
    scanned: tuple[str, ...] = ()  # those that it observes in the scan
    exact: bool = True  # whether no observation has an axis that its distribution lacks


class Arrangement(NamedTuple):
    """One reading of the data's axes: which counts experiments, and in what order the model gets the rest."""

    experiment: Hashable | None  # the dimension that counts experiments, if it isn't yet called so
    order: DimOrder
    exact: bool = True  # whether no observation has an axis that its distribution lacks


@dataclass(frozen=True)
class Probe:
    """Tests which layouts of the data a model accepts, by tracing it without compiling.

    It traces `model` on arrays like those of `record`, in any order of their dimensions.
    """

    model: Model
    record: Arguments
    _known: dict[Hashable, Use | None] = field(default_factory=dict)  # by the arrays' shapes

    def given(self, without: Hashable | None = None) -> DimOrder:
        """Return each array's dimensions in the user's order, less the experiment dimension and `without`."""
        dropped = (EXPERIMENT, without)
        return {
            name: tuple(dim for dim in array.dims if dim not in dropped)
            for name, array in self.record.arrays.items()
        }

    def use(self, order: DimOrder, resized: Mapping[Hashable, int]) -> Use | None:
        """Trace the model on arrays with their dimensions in this `order`, and some of them `resized`.

        Returns what it observes and how many steps it takes, or None if it fails or needs the data's values.
        """
        data = {}
        for name, array in self.record.arrays.items():
            shape = [resized.get(dim, array.sizes[dim]) for dim in order[name]]
            data[name] = jax.ShapeDtypeStruct(shape, jax_dtype(array.dtype))
        if (key := tuple(data.values())) not in self._known:
            try:
                self._known[key] = self._trace(data)
            except Exception:  # whatever a program raises on shapes that it wasn't written for
                self._known[key] = None
        return self._known[key]

    def _trace(self, data: PyTree) -> Use:
        """Trace the model on arrays of these shapes, and report its steps and the arguments it observes."""
        exact: dict[str, bool] = {}

        def note(site: Message) -> None:
            # As a substitution, this sees a scan's sites before they are broadcast over their values.
            if site["type"] == "sample" and site["is_observed"]:
                exact.setdefault(site["name"], prod(site["fn"].shape()) >= jnp.size(site["value"]))

        def run(arrays: Mapping[str, object]) -> None:
            handlers.substitute(self.model, substitute_fn=note)(**self.record.others, **arrays)

        observed = [site for site in find_sites(run, data)[0] if site.kind == "observed"]
        inside = [site for site in observed if site.in_scan]
        return Use(
            inside[0].shape[0] if inside else None,
            {name for site in observed if not site.dependent for name in site.arguments},
            tuple(name for site in inside for name in site.arguments),
            all(exact[site.name] for site in observed),
        )

    def time_axis(self, arrangement: Arrangement, needs_time: bool) -> tuple[Hashable | None, bool]:
        """Give the time dimension, and whether the model was seen to scan along it with a step for each row.

        A dimension with no labels is looked for only if the caller `needs_time`.
        """
        record, order = self.record, arrangement.order
        time, firsts = record.time_axis(), {dims[0] for dims in order.values() if dims}
        coords = record.renamed({arrangement.experiment: EXPERIMENT}).coords
        labelled = any(dim in coords or axes.dates_along(coords, dim) for dim in firsts)
        if time == TIME or not (time or needs_time or labelled):
            return time, False
        if (use := self.use(order, {})) and use.steps:
            along = [order[name][0] for name in use.scanned if order[name]]
            time = time or next((dim for dim in along if abs(record.sizes[dim] - use.steps) <= 1), None)
            return time, record.sizes.get(time) == use.steps
        return record.time_axis(likely=use is None or needs_time), False


class ArrangementSearch:
    """Looks for the experiments' dimension, and the order of the others, that the model can take.

    Args:
        ordered: the arrays whose order the user stated with dims=.
        split: whether the data is already one experiment of several, so that no dimension counts them.
    """

    def __init__(self, probe: Probe, ordered: Collection[str], split: bool) -> None:
        self.probe, self.ordered, self.sizes = probe, ordered, probe.record.sizes
        self.time, self.given = probe.record.time_axis(likely=True), probe.given()
        # To state an array's dims, with time first, is to say that the model takes them all.
        stated = [self.given[name] for name in self.given if name in ordered]
        taken = {self.time}.union(*(dims for dims in stated if dims[:1] == (self.time,)))
        if split or EXPERIMENT in self.sizes:
            taken = set(self.sizes)
        self.candidates = [dim for dim in self.sizes if dim not in taken]  # those that may count experiments
        self.usual = axes.experiment_axes(self.candidates, {})  # the candidates whose names suggest it

    def settle(self) -> Arrangement:
        """Return the one layout of the data's axes that the model accepts, or raise ValueError if several do.

        If none fits, the data stays as it was given, so that the user sees the model's own error.
        """
        as_given = Arrangement(None, self.given)
        if not self.usual and not any(self.time in dims[1:] for dims in self.given.values()):
            return as_given
        trials: list[dict[Hashable, int]] = [{}]
        if self.time is not None:  # first at a length that no other axis has, so that time can be followed
            length = self.sizes[self.time]
            while any(abs(length - size) <= 1 for size in self.sizes.values()):
                length += 1
            trials.insert(0, {self.time: length})
        for resized in trials:
            fits = self._best(resized)
            if len(fits) > 1:
                raise self._unclear(fits)
            if fits:
                return fits[0]
        return as_given

    def _best(self, resized: dict[Hashable, int]) -> list[Arrangement]:
        """List the layouts of the data's axes that suit the model best, with some dimensions `resized`.

        NumPyro broadcasts a distribution over an observation's extra axis, so a model may run on several
        experiments as if they were one. So where it runs only by broadcasting, that axis may still count
        experiments.
        """
        if use := self._use(self.given, resized):
            is_clear = use.exact or (use.steps is None and self.time is None)
            return [Arrangement(None, self.given), *self._fits([] if is_clear else self.usual, resized)]
        whole = self._fits([None], resized)
        exact = [fit for fit in whole if fit.exact]
        if split := self._fits(self.usual, resized):
            return exact + split
        timed = {dim for dims in self.given.values() if self.time in dims for dim in dims}
        others = [dim for dim in self.candidates if dim in timed and dim not in self.usual]
        return (exact or whole) + [fit for fit in self._fits(others, resized) if fit.exact]

    def _fits(self, experiments: Iterable[Hashable], resized: dict[Hashable, int]) -> list[Arrangement]:
        """List the layouts that the model accepts, taking each of `experiments` as the experiment dimension.

        The other dimensions are tried in the user's order, and if that fails, in the orders with time first.
        """
        fits = []
        for experiment in experiments:
            given = self.probe.given(experiment)
            for order in [given] if self._use(given, resized) else self._time_first(given):
                if use := self._use(order, resized):
                    fits.append(Arrangement(experiment, order, use.exact))
        return fits

    def _time_first(self, given: DimOrder) -> list[DimOrder]:
        """List every order with time in front. Where time has to move, the other dims may move too."""
        moved = {name: dims for name, dims in given.items() if self.time in dims[1:]}
        free = {dim: None for name, dims in moved.items() if name not in self.ordered for dim in dims}
        free.pop(self.time, None)
        orders = []
        for ranking in permutations(free) if moved and len(free) <= _MOST_PERMUTED else ():
            order = dict(given)
            for name, dims in moved.items():
                rest = dims if name in self.ordered else ranking
                order[name] = (self.time, *(dim for dim in rest if dim in dims and dim != self.time))
            if order not in orders:
                orders.append(order)
        return orders

    def _use(self, order: DimOrder, resized: dict[Hashable, int]) -> Use | None:
        """Trace the model, but return None also if its scan runs along another axis than time."""
        use = self.probe.use(order, resized)
        if use is None or use.steps is None or self.time is None:
            return use
        return use if abs(use.steps - (self.sizes | resized)[self.time]) <= 1 else None

    def _unclear(self, fits: list[Arrangement]) -> ValueError:
        """Make the error that asks the user to choose between layouts of the data that all suit the model."""
        arrays = self.probe.record.arrays
        name = max(arrays, key=lambda name: (self.time in arrays[name].dims, arrays[name].ndim))
        start = f"{name!r} has dims {arrays[name].dims}"
        if len({fit.experiment for fit in fits}) == 1:
            differing = [key for key in arrays if fits[0].order[key] != fits[1].order[key]]
            first, second = ({key: list(fit.order[key]) for key in differing} for fit in fits[:2])
            return ValueError(
                f"{start}, and the model could take them in several orders. Say which it means: "
                f"dims={first} or dims={second}, for instance."
            )
        dim = next(fit.experiment for fit in fits if fit.experiment is not None)
        whole = next((fit.order[name] for fit in fits if fit.experiment is None), arrays[name].dims)
        return ValueError(
            f"{start}: does {dim!r} count separate experiments, or readings of one? Pass "
            f"experiment_dim={dim!r} for the first, and dims={{{name!r}: {list(whole)}}} for the second."
        )
