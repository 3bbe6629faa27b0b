"""Write transport maps to netCDF: a group for each map, and a subgroup for each map that it is made of.

Each kind of map describes itself as a `StoredMap`. The module `loading` reads the files back.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppl_rom.types import Array, FilePath

if TYPE_CHECKING:
    import xarray as xr

# The dimensions of stored arrays, where they aren't "row" and then "column".
_DIMS = {"scales": "column", "component": "term", "coefficients": "term", "variables": ("term", "degree")}


class StoredMap(NamedTuple):
    """A map as its file holds it: the name of its kind, its arrays, and the maps that it is made of."""

    kind: str
    arrays: Mapping[str, Array]
    parts: Sequence["StoredMap"] = ()

    def write(self, path: FilePath) -> None:
        from ppl_rom.formats import MAP_FORMAT, save_tree  # xarray is slow to import

        save_tree(self._tree(), path, MAP_FORMAT)

    def _tree(self) -> "xr.DataTree":
        """Convert the map to an xarray tree, with a child for its arrays and one for each map inside it."""
        import xarray as xr

        children = {f"part{index}": part._tree() for index, part in enumerate(self.parts)}
        arrays = xr.Dataset()  # a group of their own, since subgroups would inherit their dimensions
        for name, array in self.arrays.items():
            arrays[name] = _DIMS.get(name, ("row", "column")[: array.ndim]), np.asarray(array)
        if arrays:
            children["arrays"] = xr.DataTree(arrays)
        return xr.DataTree(xr.Dataset(attrs={"map": self.kind, "parts": len(self.parts)}), children)
