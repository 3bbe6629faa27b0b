"""The table of ROM methods, and the two that need no regression: POD and Galerkin projection.

To add a method, write a class that follows `fitting.RomMethod`, and give it a line in `ROM_METHODS`.
"""

from collections.abc import Callable
from functools import cache, partial
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppl_rom.results.read import Groups, Trajectories
from ppl_rom.rom.assess import Assessment
from ppl_rom.rom.dmd.method import Dmd
from ppl_rom.rom.dynamics import Dynamics
from ppl_rom.rom.fitting import Fit, MethodOptions, RomMethod, polish
from ppl_rom.rom.opinf.learning import OperatorInference
from ppl_rom.rom.subspace.subspace import Subspace
from ppl_rom.rom.validation.folds import held_out_axes
from ppl_rom.rom.validation.trials import Trials
from ppl_rom.rom.validation.windows import Windows

if TYPE_CHECKING:
    from ppl_rom.rom.galerkin.projection import Projection


class Pod(RomMethod):
    """Proper orthogonal decomposition: a basis with no dynamics."""

    def fit(self, subspace: Subspace, rank: int) -> Fit:
        return Fit(Assessment(subspace, np.eye(rank, subspace.size)), None, {})


class Galerkin(RomMethod):
    """Galerkin projection: the program's own time step, projected on the leading POD modes."""

    def __init__(self, options: MethodOptions, _: Groups, __: Trajectories, projection: "Projection") -> None:
        from ppl_rom.rom.galerkin.projection import Projector  # POD and DMD don't wait for NumPyro to load

        self._refine = options.refine
        self._projector = cache(partial(Projector, projection))  # the program is analysed once

    def scan(self, subspace: Subspace, highest: int) -> Callable[[int], float]:
        """Return a function that gives the held-out forecast error at any rank up to `highest`.

        The program is projected once, at the highest rank. The lower ones are truncations of that.
        """
        projector = self._projector(subspace.snapshots)
        widest = Assessment(subspace, np.eye(highest, subspace.size))
        dynamics, _ = projector.project(widest.basis, widest)
        trials, fold_axes = Trials(subspace, projector.forcing), held_out_axes(subspace)

        def error(rank: int) -> float:
            truncated = dynamics.with_basis(widest.basis.truncate(rank))
            return trials.error_share(trials.run([_Borrowed(axes[:rank], truncated) for axes in fold_axes]))

        return error

    def fit(self, subspace: Subspace, rank: int) -> Fit:
        """Project the program's step on the first `rank` POD modes, and refine the result if asked.

        Refinement sees every cross-validation fold, so the models that give held-out errors stay unrefined.
        """
        projector = self._projector(subspace.snapshots)
        assessment = Assessment(subspace, np.eye(rank, subspace.size))
        dynamics, figures = projector.project(assessment.basis, assessment)
        held_out = [_Borrowed(axes[:rank], dynamics) for axes in held_out_axes(subspace)]
        return polish(Fit(assessment, dynamics, figures, held_out, projector.forcing), self._refine)


class _Borrowed(NamedTuple):
    """A Galerkin model for one cross-validation fold, made without projecting the program again.

    `basis` was fitted without that fold, while `dynamics` act on the POD modes of all the draws. A forecast
    starts from the state's projection on `basis`, and adds the changes that `dynamics` predict.
    """

    basis: np.ndarray  # (modes, the subspace's coordinates)
    dynamics: Dynamics

    def forecast(self, starts: np.ndarray, windows: Windows) -> np.ndarray:
        """Forecast from `starts` in the subspace's coordinates, giving (starts, steps, modes) on `basis`."""
        reduced, overlap = starts @ self.basis.T, self.basis[:, : len(self.basis)]
        borrowed = reduced @ overlap
        changes = windows.forecast(self.dynamics, borrowed) - borrowed[:, None]
        return reduced[:, None] + changes @ overlap.T


class MethodEntry(NamedTuple):
    """How to construct one ROM method, and which options of `build_rom` it accepts."""

    make: Callable[..., RomMethod]  # from the arguments of `make_method`
    options: tuple[str, ...]  # those of `build_rom` that the method takes


ROM_METHODS = {
    "dmd": MethodEntry(Dmd, ("cutoff", "params", "inputs", "stable", "refine")),
    "galerkin": MethodEntry(Galerkin, ("refine",)),
    "opinf": MethodEntry(OperatorInference, ("params", "inputs", "stable", "refine")),
    "pod": MethodEntry(lambda *_: Pod(), ()),
}


def check_options(options: MethodOptions) -> None:
    """Raise ValueError unless the method exists, and takes the options that were given."""
    name, cutoff, stable = options.name, options.cutoff, options.stable
    if name not in tuple(ROM_METHODS):
        raise ValueError(f"method must be one of {tuple(ROM_METHODS)}, not {name!r}.")
    if name == "galerkin" and options.model is None:
        raise ValueError("method='galerkin' projects the program's own step: pass the program as model=.")
    given = options._asdict() | {"cutoff": cutoff is not None, "stable": stable is not None}
    for option, is_given in given.items():
        owners = [other for other, entry in ROM_METHODS.items() if option in entry.options]
        if owners and is_given and name not in owners:
            raise ValueError(f"{option} belongs to method={' or '.join(map(repr, owners))}, not {name!r}.")
    if cutoff is not None and not (isinstance(cutoff, Real) and 0 <= float(cutoff) < 1):
        raise ValueError(f"cutoff is relative to the largest singular value, so in [0, 1); not {cutoff!r}.")
    if stable not in (True, False, None):
        raise ValueError(f"stable must be True, False or None, not {stable!r}.")


def make_method(
    options: MethodOptions, groups: Groups, draws: Trajectories, projection: "Projection | None"
) -> RomMethod:
    """Return the method that `options` name. `projection` is the program's, for Galerkin alone."""
    if options.name == "dmd" and (options.params or options.inputs or options.stable):
        # The closed form allows none of these, so it is a regression with no quadratic terms.
        return OperatorInference(options, groups, draws)
    return ROM_METHODS[options.name].make(options, groups, draws, projection)
