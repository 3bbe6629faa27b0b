"""The parts of a ROM, and how they are laid out as the groups of a netCDF file."""

from dataclasses import dataclass
from typing import Self

import xarray as xr

from ppl_rom.rom.basis import Basis
from ppl_rom.rom.clock import Clock
from ppl_rom.rom.dmd.dynamics import LinearDynamics
from ppl_rom.rom.dynamics import Dynamics
from ppl_rom.rom.opinf.dynamics import LearntDynamics
from ppl_rom.rom.states import StateLayout
from ppl_rom.rom.summary import Summary
from ppl_rom.rom.validation.bands import ErrorModel
from ppl_rom.types import Model

_BASIS_DIMS = {"center": ("cell",), "modes": ("mode", "cell"), "encoder": ("mode", "cell")}


@dataclass(frozen=True, repr=False, eq=False)
class RomParts:
    """What a ROM is made of. Each part is one group of its file, or one for each variable of the state."""

    _layout: StateLayout
    _basis: Basis
    _dynamics: Dynamics | None  # None for POD
    _clock: Clock
    _summary: Summary
    _errors: ErrorModel | None  # None if there are no held-out errors to make bands of

    def _to_tree(self) -> xr.DataTree:
        """Lay the ROM's parts out as the groups of a netCDF file."""
        basis = xr.Dataset({name: (dims, getattr(self._basis, name)) for name, dims in _BASIS_DIMS.items()})
        groups = {"basis": basis, "summary": self._summary.data, "time": self._clock.to_dataset()}
        for number, template in enumerate(self._layout.to_datasets()):
            groups[f"state/{number}"] = template
        if self._dynamics:
            groups["dynamics"] = self._dynamics.to_dataset()
        if self._errors:
            groups["errors"] = self._errors.to_dataset()
        return xr.DataTree.from_dict(groups)

    @classmethod
    def _from_tree(cls, tree: xr.DataTree, model: Model | None) -> Self:
        """Rebuild a ROM from its file's groups, in any version of the format.

        A missing part raises LookupError.
        """
        groups = {name.strip("/"): dataset for name, dataset in tree.to_dict().items()}
        layout = StateLayout.from_datasets([groups[f"state/{at}"] for at in range(len(tree["state"]))])
        basis = Basis(*(groups["basis"][name].values for name in _BASIS_DIMS))
        errors = ErrorModel.from_dataset(groups["errors"]) if "errors" in groups else None
        is_pod = groups["summary"].attrs["method"] == "pod"
        dynamics = None if is_pod else _read_dynamics(groups["dynamics"], layout, basis, model)
        clock = Clock.from_dataset(groups["time"])
        return cls(layout, basis, dynamics, clock, Summary(groups["summary"]), errors)


def _read_dynamics(saved: xr.Dataset, layout: StateLayout, basis: Basis, model: Model | None) -> Dynamics:
    """Tell the kind of dynamics by what their group holds, and read them. A new kind adds a case here."""
    if "reader" in saved:
        return LinearDynamics(basis, saved["reader"].values)
    if "learnt" in saved.attrs:
        return LearntDynamics.from_dataset(saved)
    from ppl_rom.rom.galerkin.dynamics import GalerkinDynamics  # the others don't wait for NumPyro to load

    return GalerkinDynamics.from_dataset(saved, layout, basis, model)
