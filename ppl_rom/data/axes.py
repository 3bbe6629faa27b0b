"""Which of the data's dimensions are time and the experiments, and in what order a model takes the others.

Names settle most cases. For the rest the program is traced, without compiling, on each possible arrangement,
and the data is rearranged only if just one of them fits.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers

from ppl_rom.data import names, times
from ppl_rom.data.arguments import Arguments, jax_dtype
from ppl_rom.data.names import EXPERIMENT, TIME
from ppl_rom.program.sites import find_sites

_MOST_PERMUTED = 4

Order = dict[str, tuple[Hashable, ...]]  # each array's dims, within one experiment


@dataclass(frozen=True)
class Use:
    """What a program does with arrays of some shapes."""

    steps: int | None  # of the scan that observes, if there is one
    readings: frozenset[str]  # the arguments that it observes
    scanned: tuple[str, ...]  # those that it observes in the scan
    exact: bool  # whether no reading has an axis that its distribution lacks


class Probe:
    """Traces `model` on arrays like those of one record."""

    def __init__(self, model: Callable[..., Any], record: Arguments) -> None:
        self.model, self.record = model, record
        self._known: dict[Any, Use | None] = {}

    def given(self, without: Hashable | None = None) -> Order:
        dropped = (EXPERIMENT, without)
        return {name: tuple(d for d in a.dims if d not in dropped) for name, a in self.record.arrays.items()}

    def use(self, order: Order, resized: Mapping[Hashable, int]) -> Use | None:
        """None if the program fails on such arrays, or needs their values."""
        arrays = self.record.arrays
        shapes = {
            name: tuple(resized.get(dim, arrays[name].sizes[dim]) for dim in dims)
            for name, dims in order.items()
        }
        if (key := tuple(shapes.values())) not in self._known:
            data = {
                name: jax.ShapeDtypeStruct(shapes[name], jax_dtype(arrays[name].dtype)) for name in shapes
            }
            try:
                self._known[key] = self._trace(data)
            except Exception:  # whatever a program raises on shapes that it wasn't written for
                self._known[key] = None
        return self._known[key]

    def _trace(self, data: Mapping[str, Any]) -> Use:
        exact: dict[str, bool] = {}

        def note(site: Mapping[str, Any]) -> None:
            """As a substitution, this sees a scan's sites before they are spread over their values."""
            if site["type"] == "sample" and site["is_observed"]:
                exact.setdefault(site["name"], prod(site["fn"].shape()) >= jnp.size(site["value"]))

        def run(arrays: Mapping[str, Any]) -> None:
            handlers.substitute(self.model, substitute_fn=note)(**self.record.others, **arrays)

        observed = [site for site in find_sites(run, data)[0] if site.kind == "observed"]
        inside = [site for site in observed if site.in_scan]
        return Use(
            inside[0].shape[0] if inside else None,
            frozenset(name for site in observed if not site.dependent for name in site.arguments),
            tuple(name for site in inside for name in site.arguments),
            all(exact[site.name] for site in observed),
        )


def named_time(record: Arguments, likely: bool = False) -> Hashable | None:
    """The dimension that its name, its labels or its attributes show to be time, if there is just one.

    With `likely`, names such as "day" count too.
    """
    dims = [dim for dim in record.sizes if dim != EXPERIMENT]

    def marked(dim: Hashable) -> bool:
        if (coord := record.coord(dim)) is None:
            return False
        by_convention = coord.attrs.get("axis") == "T" or coord.attrs.get("standard_name") == TIME
        return by_convention or times.kind(coord.values) not in ("numbers", "text")

    for test in (lambda dim: dim == TIME, marked, names.may_mean_time if likely else names.means_time):
        if found := [dim for dim in dims if test(dim)]:
            return found[0] if len(found) == 1 else None
    return None


@dataclass(frozen=True)
class Axes:
    experiment: Hashable | None  # a dimension that is not yet called so
    time: Hashable | None
    order: Order
    scanned: bool = False  # whether the program was seen to scan along `time`, a step for each row


def find_axes(probe: Probe, time: Hashable | None, ordered: set[str], needs_time: bool, split: bool) -> Axes:
    """`time` is None unless it is certain. The user has stated the order of the arrays in `ordered`.

    `split` if the record is one experiment of several. Raises ValueError if several readings fit.
    """
    record, given = probe.record, probe.given()
    guess = time or named_time(record, likely=True)
    # Those that may yet count experiments. To state an array's dims is to say that the model takes them all.
    kept = {
        guess,
        *(dim for name in ordered for dim in record.arrays[name].dims if given[name][:1] == (guess,)),
    }
    free = [] if split or EXPERIMENT in record.sizes else [dim for dim in record.sizes if dim not in kept]
    usual = [dim for dim in free if names.means_experiment(dim)]
    experiment, order = None, given
    if usual or any(guess in dims[1:] for dims in given.values()):
        experiment, order = _Search(probe, guess, free, usual, ordered).settle()
    firsts = {dims[0] for dims in order.values() if dims}
    named = record if experiment is None else record.renamed({experiment: EXPERIMENT})
    labelled = any(record.coord(dim) is not None or named.dates_along(dim) for dim in firsts)
    if time == TIME or not (time or needs_time or labelled):
        return Axes(experiment, time, order)
    if (use := probe.use(order, {})) and use.steps:
        along = [order[name][0] for name in use.scanned if order[name]]
        time = time or next((dim for dim in along if abs(record.sizes[dim] - use.steps) <= 1), None)
        return Axes(experiment, time, order, time is not None and record.sizes[time] == use.steps)
    return Axes(experiment, time or (guess if use is None or needs_time else None), order)


@dataclass(frozen=True)
class _Search:
    probe: Probe
    time: Hashable | None
    free: list[Hashable]  # dimensions that may count experiments
    usual: list[Hashable]  # those whose names suggest it
    ordered: set[str]

    def settle(self) -> tuple[Hashable | None, Order]:
        """The experiments' dimension and the order that fit; else the data as given, for its own errors."""
        given, sizes = self.probe.given(), self.probe.record.sizes
        trials: list[dict[Hashable, int]] = [{}]
        if self.time is not None:  # first at a length that no other axis has, so that it can be followed
            others = {size + near for size in sizes.values() for near in (-1, 0, 1)}
            trials.insert(0, {self.time: min(set(range(sizes[self.time], max(others) + 2)) - others)})
        for resized in trials:
            if use := self._fit(given, resized):
                flat = use.steps is None and self.time is None
                split = [] if use.exact or flat else self._fits(self.usual, resized)
                if split:
                    raise self._unclear([(None, given, use), *split])
                break
            if fits := self._best(resized):
                if len(fits) > 1:
                    raise self._unclear(fits)
                return fits[0][:2]
        return None, given

    def _best(self, resized: dict[Hashable, int]) -> list[tuple[Any, Order, Use]]:
        whole = self._fits([None], resized)
        exact = [fit for fit in whole if fit[2].exact]
        if split := self._fits(self.usual, resized):
            return exact + split
        if self.time is None:
            return exact or whole
        timed = {dim: None for dims in self.probe.given().values() if self.time in dims for dim in dims}
        others = [dim for dim in timed if dim in self.free and dim not in self.usual]
        return (exact or whole) + [fit for fit in self._fits(others, resized) if fit[2].exact]

    def _fits(self, experiments: list[Any], resized: dict[Hashable, int]) -> list[tuple[Any, Order, Use]]:
        fits = []
        for experiment in experiments:
            given = self.probe.given(experiment)
            if experiment is not None and (use := self._fit(given, resized)):
                fits.append((experiment, given, use))
                continue
            uses = [(order, self._fit(order, resized)) for order in self._time_first(given)]
            fits += [(experiment, order, use) for order, use in uses if use]
        return fits

    def _time_first(self, given: Order) -> Iterator[Order]:
        """Where time has to move, the order of the other dimensions means nothing either."""
        moved = {name: dims for name, dims in given.items() if self.time in dims[1:]}
        free = {dim: None for name, dims in moved.items() if name not in self.ordered for dim in dims}
        free.pop(self.time, None)
        seen = []
        for ranking in permutations(free) if moved and len(free) <= _MOST_PERMUTED else ():
            order = dict(given)
            for name, dims in moved.items():
                rest = dims if name in self.ordered else ranking
                order[name] = (self.time, *(dim for dim in rest if dim in dims and dim != self.time))
            if order not in seen:
                seen.append(order)
                yield order

    def _fit(self, order: Order, resized: dict[Hashable, int]) -> Use | None:
        use = self.probe.use(order, resized)
        if use is None or use.steps is None or self.time is None:
            return use
        return (
            use if abs(use.steps - resized.get(self.time, self.probe.record.sizes[self.time])) <= 1 else None
        )

    def _unclear(self, fits: list[tuple[Any, Order, Use]]) -> ValueError:
        arrays = self.probe.record.arrays
        name = max(arrays, key=lambda name: (self.time in arrays[name].dims, arrays[name].ndim))
        start = f"{name!r} has dims {arrays[name].dims}"
        if len({fit[0] for fit in fits}) == 1:
            first, second = (
                {n: list(d) for n, d in a[1].items() if d != b[1][n]} for a, b in (fits[:2], fits[1::-1])
            )
            return ValueError(
                f"{start}, and the model could take them in several orders. Say which it means: "
                f"dims={first} or dims={second}, for instance."
            )
        dim = next(fit[0] for fit in fits if fit[0] is not None)
        whole = next((fit[1][name] for fit in fits if fit[0] is None), arrays[name].dims)
        return ValueError(
            f"{start}: does {dim!r} count separate experiments, or readings of one? Pass "
            f"experiment_dim={dim!r} for the first, and dims={{{name!r}: {list(whole)}}} for the second."
        )
