"""The old calls of `formats`, until their callers have moved."""

import xarray as xr

from ppl_rom import formats
from ppl_rom.formats import readable as readable
from ppl_rom.formats import whole as whole
from ppl_rom.types import FilePath


def save_tree(tree: xr.DataTree, path: FilePath, kind: str, version: int) -> None:
    formats.save_tree(tree, path, formats.Format(kind, version))


def load_tree(path: FilePath, kind: str, version: int) -> xr.DataTree:
    return formats.load_tree(path, formats.Format(kind, version))


def require_format(source: FilePath, found: object, version: int) -> None:
    formats.require_format(source, found, formats.Format("", version))
