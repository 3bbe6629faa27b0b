"""Maps as netCDF files: one group for each map, with the maps that it is made of as its subgroups."""

from os import PathLike

import numpy as np
import xarray as xr

from ppl_rom.files import load_tree, save_tree, whole
from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.maps import AffineMap, ComposedMap, GaussianMap, InverseMap, LazyMap, Map
from ppl_rom.transport.terms import Terms, padded
from ppl_rom.transport.triangular import TriangularMap

KIND = "transport map"
FORMAT = 1


def write(transport: Map, path: str | PathLike) -> None:
    save_tree(_to_tree(transport), path, KIND, FORMAT)


def read(path: str | PathLike) -> Map:
    tree = load_tree(path, KIND, FORMAT)
    with whole(path):
        return _from_tree(tree)


def _node(kind: str, *inner: Map, **arrays: tuple[str, object]) -> xr.DataTree:
    # Arrays sit in a group of their own, since subgroups would inherit their dimensions.
    variables = {name: (dims.split(), np.asarray(values)) for name, (dims, values) in arrays.items()}
    children = {f"part{index}": _to_tree(part) for index, part in enumerate(inner)}
    if variables:
        children["arrays"] = xr.DataTree(xr.Dataset(variables))
    return xr.DataTree(xr.Dataset(attrs={"map": kind, "parts": len(inner)}), children)


def _to_tree(transport: Map) -> xr.DataTree:
    match transport:
        case TriangularMap(terms=terms):
            return _node(
                "triangular",
                component=("term", terms.component),
                variables=("term degree", padded([used for _, used in terms.terms], -1)),
                coefficients=("term", transport.coefficients),
            )
        case AffineMap():
            return _node("affine", shift=("row", transport.shift), matrix=("row column", transport.matrix))
        case GaussianMap(gaussian=gaussian):
            return _node(
                "gaussian",
                mean=("row", gaussian.mean),
                directions=("row column", gaussian.directions),
                scales=("column", gaussian.scales),
            )
        case LazyMap():
            return _node("lazy", transport.inner, basis=("row column", transport.basis))
        case InverseMap():
            return _node("inverse", transport.inner)
        case ComposedMap():
            return _node("composed", *transport.parts)
    raise TypeError(f"the file format has no place for a {type(transport).__name__}")


def _from_tree(tree: xr.DataTree) -> Map:
    parts = [_from_tree(tree.children[f"part{index}"]) for index in range(tree.attrs["parts"])]

    def arrays(*names: str) -> list[np.ndarray]:
        return [np.asarray(tree.children["arrays"][name].values) for name in names]

    match tree.attrs["map"]:
        case "triangular":
            component, variables, coefficients = arrays("component", "variables", "coefficients")
            used = [tuple(row[row >= 0].tolist()) for row in variables]
            terms = Terms(int(component.max()) + 1, zip(component.tolist(), used, strict=True))
            return TriangularMap(terms, coefficients)
        case "affine":
            return AffineMap(*arrays("shift", "matrix"))
        case "gaussian":
            return GaussianMap(Gaussian(*arrays("mean", "directions", "scales")))
        case "lazy":
            return LazyMap(arrays("basis")[0], parts[0])
        case "inverse":
            return InverseMap(parts[0])
        case "composed":
            return ComposedMap(parts)
    raise ValueError(f"the file holds an unknown kind of map, {tree.attrs['map']!r}")
