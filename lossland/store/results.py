"""Results as NetCDF-4 files that say how to get them again."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np
import xarray as xr

from ..errors import FilePath, LosslandError, reading
from ..params.trees import is_key
from . import li_surfaces, vtp
from .files import WrongEnding, check_writable, write_atomically
from .limits import check_hdf5
from .refined import is_refined

FORMAT_VERSION = 1


def provenance(kind: str, settings: dict[str, Any], precision: str | None = None) -> dict[str, Any]:
    """The attributes that every result has. NetCDF takes no dict, bool or None, so those are JSON.

    >>> ll.provenance("sweep", {"width": 16})["settings"]
    '{"width": 16}'
    """
    device = jax.local_devices()[0]
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "settings": as_json(settings),
        "versions": as_json({name: version(name) for name in ("lossland", "jax", "jaxlib", "numpy")}),
        "device": f"{device.platform}: {device.device_kind}",
        "matmul_precision": precision or str(jax.default_matmul_precision.value or "default"),
    }


def as_json(value: Any) -> str:
    def plain(item: Any) -> Any:
        if is_key(item):
            item = jax.random.key_data(item)
        return np.asarray(item).tolist() if hasattr(item, "shape") else str(item)

    return json.dumps(value, default=plain, sort_keys=True)


def settings(result: xr.Dataset) -> dict[str, Any]:
    """The settings that a result was made with.

    >>> ll.settings(result)["scaling"]
    ['filter', 'filter']
    """
    return dict(json.loads(result.attrs["settings"]))


def check_result_name(path: FilePath) -> Path:
    try:
        return check_writable(path, ".nc")
    except WrongEnding as error:
        others = "ll.export writes .h5 and .vtp, ll.plot.save pictures, and result.to_dataframe().to_csv a table"
        raise LosslandError(f"{error}; from the result, {others}") from None


def save(result: xr.Dataset, path: FilePath) -> None:
    """Write a result as NetCDF, atomically. Labels that are neither all numbers nor all text become text.

    >>> ll.save(result, "surface.nc")
    """
    path = check_result_name(path)
    mixed = {name: labels for name, labels in result.coords.items() if labels.dtype == object and labels.ndim == 1}
    texts = {name: labels.copy(data=[str(label) for label in labels.values]) for name, labels in mixed.items()}
    stamped = result.assign_coords(texts).assign_attrs({"format_version": FORMAT_VERSION} | result.attrs)
    # Built in memory: HDF5 does not recover from a disk that fills while it writes.
    # A copy: left in a traceback, xarray's view of its buffer crashes Python 3.12's garbage collector.
    write_atomically(path, bytes(stamped.to_netcdf(engine="h5netcdf")))


def load(path: FilePath) -> xr.Dataset:
    """A lossland result, finished or not, or a surface file written by Li et al.'s code.

    >>> ll.save(result, "surface.nc")
    >>> ll.load("surface.nc")["loss"].dims
    ('y', 'x')
    """
    with reading(path, "a lossland result or a surface file") as path:
        with h5py.File(path, "r", locking=False) as file:
            check_hdf5(file)
            if "xcoordinates" in file:
                return li_surfaces.read(file).assign_attrs(format_version=FORMAT_VERSION)
        result = xr.load_dataset(path, engine="h5netcdf")
        if "format_version" not in result.attrs:
            raise LosslandError("not a lossland result or a surface file: it has no format version")
        if result.attrs["format_version"] > FORMAT_VERSION:
            raise LosslandError(f"has format version {result.attrs['format_version']}; upgrade lossland")
        return result


def export(result: xr.Dataset, path: FilePath) -> None:
    """Write a surface for other programs: .h5 for Li et al.'s plotting code, or .vtp for ParaView.

    >>> ll.export(result, "surface.vtp")
    """
    path = check_writable(path, ".h5", ".vtp")
    if is_refined(result):
        raise LosslandError(
            f"a {path.suffix} file holds a plain grid, and would lose the added points; export "
            'result.drop_dims("added"), or a surface that reuses this one on a finer grid'
        )
    (vtp if path.suffix.lower() == ".vtp" else li_surfaces).write(result, path)
