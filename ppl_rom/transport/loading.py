"""Read a map back from the netCDF file that `storage` wrote."""

from typing import TYPE_CHECKING

import numpy as np

from ppl_rom.transport.gaussian import Gaussian
from ppl_rom.transport.maps import AffineMap, ComposedMap, GaussianMap, InverseMap, LazyMap, Map
from ppl_rom.transport.terms import Terms
from ppl_rom.transport.triangular import TriangularMap
from ppl_rom.types import FilePath

if TYPE_CHECKING:
    import xarray as xr


def load_map(path: FilePath) -> Map:
    """Read the map that `Map.save` wrote. Its arrays are NumPy's."""
    from ppl_rom.formats import MAP_FORMAT, load_tree, whole  # xarray is slow to import

    tree = load_tree(path, MAP_FORMAT)
    with whole(path):
        return _from_tree(tree)


def _from_tree(tree: "xr.DataTree") -> Map:
    """Make the map that one group of a file describes, with its subgroups as its parts."""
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
