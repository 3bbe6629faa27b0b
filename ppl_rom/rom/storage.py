"""A ROM's parts as the groups of a netCDF file."""

import os
from collections.abc import Callable
from typing import NamedTuple

import xarray as xr

from ppl_rom.files import load_tree, save_tree, whole
from ppl_rom.rom.basis import Basis
from ppl_rom.rom.clock import Clock
from ppl_rom.rom.dmd.dynamics import LinearDynamics
from ppl_rom.rom.dynamics import Dynamics
from ppl_rom.rom.states import StateLayout
from ppl_rom.rom.summary import Summary
from ppl_rom.rom.validation.bands import ErrorModel

KIND, FORMAT = "ROM", 3


class Parts(NamedTuple):
    layout: StateLayout
    basis: Basis
    dynamics: Dynamics | None
    clock: Clock
    summary: Summary
    errors: ErrorModel | None


def save_parts(parts: Parts, path: str | os.PathLike) -> None:
    basis = parts.basis
    arrays = {
        "center": ("cell", basis.center),
        "modes": (("mode", "cell"), basis.modes),
        "encoder": (("mode", "cell"), basis.encoder),
    }
    groups = {"basis": xr.Dataset(arrays), "summary": parts.summary.data}
    groups["time"] = parts.clock.to_dataset()
    groups |= {f"state/{number}": each for number, each in enumerate(parts.layout.to_datasets())}
    if parts.dynamics:
        groups["dynamics"] = parts.dynamics.to_dataset()
    if parts.errors:
        groups["errors"] = parts.errors.to_dataset()
    save_tree(xr.DataTree.from_dict(groups), path, KIND, FORMAT)


def load_parts(path: str | os.PathLike, model: Callable | None) -> Parts:
    tree = load_tree(path, KIND, FORMAT)
    groups = {name.strip("/"): dataset for name, dataset in tree.to_dict().items()}
    with whole(path):
        layout = StateLayout.from_datasets(
            [groups[f"state/{number}"] for number in range(len(tree["state"]))]
        )
        basis = Basis(*(groups["basis"][name].values for name in ("center", "modes", "encoder")))
        clock, summary = Clock.from_dataset(groups["time"]), Summary(groups["summary"])
        errors = ErrorModel.from_dataset(groups["errors"]) if "errors" in groups else None
        method = summary.data.attrs["method"]
        dynamics = (
            None if method == "pod" else _load_dynamics(method, groups["dynamics"], layout, basis, model)
        )
    return Parts(layout, basis, dynamics, clock, summary, errors)


def _load_dynamics(
    method: str, saved: xr.Dataset, layout: StateLayout, basis: Basis, model: Callable | None
) -> Dynamics:
    if method == "dmd" and "reader" in saved:
        return LinearDynamics(basis, saved["reader"].values)
    if method == "galerkin":
        from ppl_rom.rom.galerkin import fast  # POD and DMD don't wait for NumPyro to load

        return fast.load_dynamics(saved, layout, basis, model)
    from ppl_rom.rom.opinf import learning

    return learning.load_dynamics(saved, basis)
