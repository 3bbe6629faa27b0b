"""Read a map back from the netCDF file that `storage` wrote."""

from typing import TYPE_CHECKING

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
    stored = tree.children["arrays"].dataset if "arrays" in tree.children else {}
    arrays = {name: variable.to_numpy() for name, variable in stored.items()}
    match tree.attrs["map"]:
        case "triangular":
            components = arrays["component"].tolist()
            variables = [tuple(row[row >= 0].tolist()) for row in arrays["variables"]]
            terms = Terms(max(components) + 1, zip(components, variables, strict=True))
            return TriangularMap(terms, arrays["coefficients"])
        case "affine":
            return AffineMap(arrays["shift"], arrays["matrix"])
        case "gaussian":
            return GaussianMap(Gaussian(arrays["mean"], arrays["directions"], arrays["scales"]))
        case "lazy":
            return LazyMap(arrays["basis"], parts[0])
        case "inverse":
            return InverseMap(parts[0])
        case "composed":
            return ComposedMap(parts)
    raise ValueError(f"the file holds an unknown kind of map, {tree.attrs['map']!r}")
