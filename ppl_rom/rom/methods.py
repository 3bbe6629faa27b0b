"""Each method behind one interface: its model at a rank, and models that haven't seen each fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppl_rom.results.read import Groups, Trajectories
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.dmd.cutoff import held_out_maps, settle_cutoff
from ppl_rom.rom.dmd.dmd import LowRankMap, fit_dmd
from ppl_rom.rom.dmd.dynamics import FactoredMap, LinearDynamics
from ppl_rom.rom.dynamics import Dynamics, ForcingOf
from ppl_rom.rom.states import BatchLabels
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.folds import held_out_axes
from ppl_rom.rom.validation.rank import held_out_loss
from ppl_rom.rom.validation.trials import ReducedModel, Trials
from ppl_rom.types import Model

if TYPE_CHECKING:
    from ppl_rom.rom.galerkin.projection import Projection
    from ppl_rom.rom.opinf.learning import Learning

HORIZON = 8  # of the roll-outs that choose a rank. On long ones, a chaotic system defeats every rank alike.


class Fit(NamedTuple):
    basis: Basis
    dynamics: Dynamics | None
    figures: dict
    held_out: Sequence[ReducedModel]  # one for each fold


def unforced(chosen: np.ndarray) -> tuple[dict, dict]:
    return {}, {}


def _refine(*arguments: Any) -> tuple[Any, dict]:
    from ppl_rom.rom.validation.refine import refine  # POD and DMD load JAX for nothing else

    return refine(*arguments)


@dataclass
class Pod:
    subspace: Subspace

    @property
    def forcing(self) -> ForcingOf:
        return unforced

    def most_rank(self, highest: int) -> int:
        return highest

    def held_out_share(self, rank: int, highest: int) -> float:
        """The held-out squared error at `rank`, as a share of the squared norm, in a scan up to `highest`."""
        return self.basis_share(rank)

    def basis_share(self, rank: int) -> float:
        """The same for the nearest states in a POD basis."""
        return self._loss[rank] / self.subspace.total_energy

    def fit(self, rank: int, refine: bool) -> Fit:
        basis, assessment = self._leading(rank)
        return Fit(basis, None, assessment.basis_figures(), [])

    def _leading(self, rank: int) -> tuple[Basis, Assessment]:
        axes = np.eye(rank, self.subspace.size)
        return Basis.spanning(self.subspace, axes), Assessment(self.subspace, axes)

    def _finished(
        self, dynamics: Dynamics, assessment: Assessment, refine: bool, without: Callable | None = None
    ) -> tuple[Dynamics, dict]:
        """`without(fold)` gives the operators of a fit that hasn't seen that fold, if they are fitted."""
        figures: dict = {}
        if refine:
            dynamics, figures = _refine(dynamics, self.forcing, assessment, without)
        if (matrix := getattr(dynamics, "matrix", None)) is not None:
            figures["spectral_radius"] = np.abs(np.linalg.eigvals(matrix)).max()
        rolled = assessment.rollout_figures(dynamics, self.forcing)
        return dynamics, assessment.basis_figures() | rolled | figures

    @cached_property
    def _loss(self) -> np.ndarray:
        return held_out_loss(self.subspace)

    @cached_property
    def _trials(self) -> Trials:
        return Trials(self.subspace, self.forcing, HORIZON)


@dataclass
class Dmd(Pod):
    cutoff: float | None
    _scan_cutoff: float | None = None

    def held_out_share(self, rank: int, highest: int) -> float:
        if self._scan_cutoff is None:
            self._scan_cutoff = settle_cutoff(self.subspace, highest, self.cutoff)
        return self._trials.error_share(self._trials.run(self._held_out(rank, self._scan_cutoff)))

    def fit(self, rank: int, refine: bool) -> Fit:
        subspace = self.subspace
        found = fit_dmd(subspace, rank, settle_cutoff(subspace, rank, self.cutoff))
        figures: dict = {}
        if refine:
            found, figures = self._refined(found)
        basis, assessment = Basis.spanning(subspace, found.basis), Assessment(subspace, found.basis)
        dynamics = LinearDynamics(basis, subspace.snapshots.geometry.functionals(subspace.lift(found.reader)))
        figures = assessment.basis_figures() | assessment.dmd_figures(found) | figures
        return Fit(basis, dynamics, figures, self._held_out(rank, found.cutoff))

    def _held_out(self, rank: int, cutoff: float) -> list[ReducedModel]:
        maps = held_out_maps(self.subspace, rank, cutoff)
        return [(each.basis, LinearDynamics(Basis.within(each.basis), each.reader)) for each in maps]

    def _refined(self, found: LowRankMap) -> tuple[LowRankMap, dict]:
        maps = [*held_out_maps(self.subspace, len(found.basis), found.cutoff), found]
        *partial_fits, whole = ({"reader": each.reader, "writer": each.basis} for each in maps)
        assessment = Assessment(self.subspace, np.eye(self.subspace.size))
        better, figures = _refine(FactoredMap(whole), unforced, assessment, partial_fits.__getitem__)
        if not figures["refined"]:
            return found, figures
        # The same map, with the basis in order of how much of the snapshots it predicts.
        columns, mixing = np.linalg.qr(np.asarray(better.operators["writer"], np.float64).T)
        reader = mixing @ better.operators["reader"]
        turn = np.linalg.svd(reader * self.subspace.singular_values)[0].T
        return replace(found, basis=turn @ columns.T, reader=turn @ reader), figures


@dataclass
class Learnt(Pod):
    learning: "Learning"

    @property
    def forcing(self) -> ForcingOf:
        return self.learning.forcing

    def most_rank(self, highest: int) -> int:
        return min(highest, self.learning.most_rank)

    def held_out_share(self, rank: int, highest: int) -> float:
        models = self.learning.held_out_models(self.subspace, rank, quick=True)
        return self._trials.error_share(self._trials.run(models))

    def fit(self, rank: int, refine: bool) -> Fit:
        basis, assessment = self._leading(rank)
        dynamics, own = self.learning.finish(basis, assessment)
        without = partial(self.learning.operators_without, rank)
        final, figures = self._finished(dynamics, assessment, refine, without)
        return Fit(basis, final, own | figures, self.learning.held_out_models(self.subspace, rank))


@dataclass
class Galerkin(Pod):
    projection: "Projection"
    _widest: tuple[Basis, Dynamics] | None = None

    @property
    def forcing(self) -> ForcingOf:
        return self.projection.forcing

    def held_out_share(self, rank: int, highest: int) -> float:
        if self._widest is None:
            basis, assessment = self._leading(highest)
            self._widest = basis, self.projection.finish(basis, assessment)[0]
        basis, dynamics = self._widest
        models = self._held_out(rank, dynamics.with_basis(basis.truncate(rank)))
        return self._trials.error_share(self._trials.run(models))

    def fit(self, rank: int, refine: bool) -> Fit:
        basis, assessment = self._leading(rank)
        dynamics, own = self.projection.finish(basis, assessment)
        final, figures = self._finished(dynamics, assessment, refine)  # refinement sees every fold
        return Fit(basis, final, own | figures, self._held_out(rank, dynamics))

    def _held_out(self, rank: int, dynamics: Dynamics) -> list[ReducedModel]:
        return [(axes[:rank], _Borrowed(dynamics, axes[:rank, :rank])) for axes in self._fold_axes]

    @cached_property
    def _fold_axes(self) -> list[np.ndarray]:
        return held_out_axes(self.subspace)


@dataclass(frozen=True)
class _Borrowed:
    """Galerkin on a fold's basis, without projecting the program again: it takes another basis's changes."""

    dynamics: Dynamics
    overlap: np.ndarray  # (k, k): the fold's modes in the other basis

    def roll_out(
        self, reduced: np.ndarray, batch: BatchLabels, steps: int, params: Any, inputs: Any
    ) -> np.ndarray:
        start = reduced @ self.overlap
        changes = self.dynamics.roll_out(start, batch, steps, params, inputs) - start[:, None]
        return reduced[:, None] + changes @ self.overlap.T


METHODS = {  # each method's name, and the options of `build_rom` that it takes
    "dmd": ("cutoff", "params", "inputs", "stable", "refine"),
    "galerkin": ("refine",),
    "opinf": ("params", "inputs", "stable", "refine"),
    "pod": (),
}


@dataclass(frozen=True)
class MethodOptions:
    """The arguments of `build_rom` that choose and configure the method. Making one checks them."""

    name: str
    model: Model | None
    cutoff: float | None
    params: Sequence[str]
    inputs: Sequence[str]
    stable: bool | None
    refine: bool
    of_means: bool  # whether each experiment's mean is fitted, in place of its draws

    def __post_init__(self) -> None:
        if self.name not in tuple(METHODS):
            raise ValueError(f"method must be one of {tuple(METHODS)}, not {self.name!r}.")
        if self.name == "galerkin" and self.model is None:
            raise ValueError("method='galerkin' projects the program's own step: pass the program as model=.")
        for option in METHODS["dmd"]:
            value = getattr(self, option)
            is_given = value is not None if option in ("cutoff", "stable") else bool(value)
            if is_given and option not in METHODS[self.name]:
                owners = " or ".join(repr(name) for name in METHODS if option in METHODS[name])
                raise ValueError(f"{option} belongs to method={owners}, not {self.name!r}.")
        if self.cutoff is not None and not (isinstance(self.cutoff, Real) and 0 <= float(self.cutoff) < 1):
            raise ValueError(
                f"cutoff is relative to the largest singular value, so in [0, 1); not {self.cutoff!r}."
            )


def make_method(
    options: MethodOptions, groups: Groups, draws: Trajectories, projection: "Projection | None"
) -> Callable[[Subspace], Pod]:
    """Return the method that `options` name. `projection` is the program's, for Galerkin alone."""
    if projection:
        return partial(Galerkin, projection=projection)
    if options.name == "opinf" or options.params or options.inputs or options.stable:
        from ppl_rom.rom.opinf.learning import Learning

        given = {
            name: getattr(options, name) for name in ("params", "inputs", "stable", "cutoff", "of_means")
        }
        return partial(Learnt, learning=Learning(groups, draws, quadratic=options.name == "opinf", **given))
    return partial(Dmd, cutoff=options.cutoff) if options.name == "dmd" else Pod
