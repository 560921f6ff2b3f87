"""Surface files in the HDF5 layout of Li et al.'s code."""

import io
import json

import h5py
import numpy as np
import xarray as xr

from ..errors import FilePath, LosslandError
from .files import write_atomically

# Their name: our name, their unit, and their mark for a point that is not computed.
_VARIABLES = {
    "train_loss": ("loss", 1, -1),
    "train_acc": ("accuracy", 100, -1),
    "test_loss": ("test_loss", 1, -1),
    "test_acc": ("test_accuracy", 100, -1),
    "max_eig": ("largest", 1, -1),
    "min_eig": ("smallest", 1, 1),
}
UNKNOWN_COUNT = -1


def read(file: h5py.File) -> xr.Dataset:
    """Their files do not say how many examples were used, so `examples` is -1 at a computed point."""
    coords = {axis: file[f"{axis}coordinates"][()] for axis in "yx" if f"{axis}coordinates" in file}
    shape = tuple(len(values) for values in coords.values())
    result = xr.Dataset(coords=coords, attrs={"kind": "surface", "settings": "{}"})
    for theirs, (ours, unit, missing) in _VARIABLES.items():
        if theirs in file:
            # Their arrays are declared (nx, ny) but filled with x fastest.
            values = file[theirs][()].reshape(shape)
            result[ours] = (tuple(coords), np.where(values == missing, np.nan, values / unit))
            counts = np.where(values == missing, 0, UNKNOWN_COUNT)
            if "examples" not in result:
                result["examples"] = (tuple(coords), counts)
            elif (counts != result["examples"].values).any():
                # Their runs fill each variable apart.
                result[f"{ours}_examples"] = (tuple(coords), counts)
            if theirs.endswith("_eig"):
                result[ours].attrs["note"] = "summed over batches: only the ratio of the two is meaningful"
    if not result.data_vars:
        raise LosslandError(f"holds coordinates but none of {', '.join(_VARIABLES)}")
    if "largest" in result and "smallest" in result:
        result["ratio"] = abs(result["smallest"] / result["largest"].where(result["largest"] != 0))
        result["ratio"].attrs = {"long_name": "|smallest / largest eigenvalue|"}
        done = [result.get(f"{name}_examples", result["examples"]) != 0 for name in ("largest", "smallest")]
        if ((done[0] & done[1]) != (result["examples"] != 0)).any():
            result["ratio_examples"] = xr.where(done[0] & done[1], UNKNOWN_COUNT, 0)
    if "dir_file" in file:
        result.attrs["dir_file"] = file["dir_file"].asstr()[()]
    return result


def write(result: xr.Dataset, path: FilePath) -> None:
    """Write a surface as their code would have."""
    axes = [axis for axis in "yx" if axis in result.dims]
    if json.loads(result.attrs.get("settings", "{}")).get("command", {}).get("split") == "test":
        result = result.rename({name: f"test_{name}" for name in ("loss", "accuracy") if name in result})
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        for axis in axes:
            file[f"{axis}coordinates"] = result[axis].values
        for theirs, (ours, unit, missing) in _VARIABLES.items():
            if ours in result:
                done = result.get(f"{ours}_examples", result["examples"]) != 0
                values = (result[ours] * unit).where(done, missing).transpose(*axes).values
                file[theirs] = values.reshape(values.shape[::-1])
        file["dir_file"] = result.attrs.get("dir_file", "")
    write_atomically(path, buffer.getvalue())
