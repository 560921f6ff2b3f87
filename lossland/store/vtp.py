"""A surface as VTK PolyData, for ParaView."""

from xml.etree import ElementTree

import numpy as np
import xarray as xr

from ..errors import FilePath, LosslandError
from .files import write_atomically


def write(result: xr.Dataset, path: FilePath) -> None:
    """Height is log10 of the loss if that is positive, else the loss. Cells beside a non-finite loss are left out."""
    if "loss" not in result or set(result["loss"].dims) != {"x", "y"} or min(result["loss"].shape) < 2:
        raise LosslandError("a .vtp file needs a loss with two or more points in x and y")
    maps = [name for name, values in result.items() if set(values.dims) == {"x", "y"}]
    result = result[maps].sortby(["y", "x"]).transpose("y", "x")
    loss = result["loss"].values
    finite = np.isfinite(loss)
    heights = np.log10(loss[finite]) if (loss[finite] > 0).all() else loss[finite]
    x, y = np.meshgrid(result["x"], result["y"])
    index = np.where(finite, np.cumsum(finite).reshape(finite.shape) - 1, -1)
    quads = np.stack([index[:-1, :-1], index[:-1, 1:], index[1:, 1:], index[1:, :-1]], axis=-1).reshape(-1, 4)
    quads = quads[quads.min(1) >= 0]

    child = ElementTree.SubElement
    root = ElementTree.Element("VTKFile", type="PolyData", version="1.0")
    piece = child(child(root, "PolyData"), "Piece", NumberOfPoints=str(finite.sum()), NumberOfPolys=str(len(quads)))

    def add(parent: ElementTree.Element, name: str, values: np.ndarray, components: int = 1) -> None:
        kind = "Int64" if values.dtype.kind == "i" else "Float64"
        array = child(parent, "DataArray", Name=name, type=kind, NumberOfComponents=str(components), format="ascii")
        array.text = " ".join(map(repr, values.ravel().tolist()))

    add(child(piece, "Points"), "points", np.column_stack([x[finite], y[finite], heights]), 3)
    polygons, point_data = child(piece, "Polys"), child(piece, "PointData", Scalars="loss")
    add(polygons, "connectivity", quads)
    add(polygons, "offsets", 4 * np.arange(1, len(quads) + 1))
    for name in maps:
        add(point_data, str(name), result[name].values[finite].astype(float))
    write_atomically(path, ElementTree.tostring(root, "utf-8", xml_declaration=True))
