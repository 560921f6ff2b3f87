"""Direction files in the HDF5 layout of Li et al.'s code."""

import io
from collections.abc import Sequence

import h5py
import jax

from ..errors import FilePath, LosslandError, reading
from ..nets import Net
from ..params.trees import PyTree
from .files import check_writable, write_atomically
from .limits import check_hdf5
from .torch_names import from_torch, parameter_names, to_torch

_GROUPS = ("xdirection", "ydirection")


def load_directions(path: FilePath, net: Net) -> tuple[PyTree, ...]:
    """The one or two directions of a file, as pytrees like the parameters of `net`.

    >>> net = ll.nets.named("resnet8", (32, 32, 3), 10)
    >>> ll.save_directions(ll.random_directions(key, net.init(key)[0]), "directions.h5", net)
    >>> dx, dy = ll.load_directions("directions.h5", net)
    """
    names, like = parameter_names(net), jax.eval_shape(net.init, jax.random.key(0))[0]
    with reading(path, "a direction file") as path, h5py.File(path, "r", locking=False) as file:
        check_hdf5(file)
        if _GROUPS[0] not in file:
            raise LosslandError("not a direction file: it has no group xdirection")
        directions = []
        for group in (file[name] for name in _GROUPS if name in file):
            tensors = {name: group[str(index)][()] for index, name in enumerate(names) if str(index) in group}
            directions.append(from_torch(tensors, names, like))
            if len(group) != len(names):
                raise LosslandError(f"tensor {len(names)} of {group.name} has no place in the model")
        return tuple(directions)


def save_directions(directions: Sequence[PyTree], path: FilePath, net: Net) -> None:
    """Write one or two directions for Li et al.'s code.

    >>> net = ll.nets.named("resnet8", (32, 32, 3), 10)
    >>> ll.save_directions(ll.random_directions(key, net.init(key)[0]), "directions.h5", net)
    """
    check_writable(path, ".h5")
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        for group, direction in zip(_GROUPS[: len(directions)], directions, strict=True):
            for index, tensor in enumerate(to_torch(direction, parameter_names(net)).values()):
                file[f"{group}/{index}"] = tensor
    write_atomically(path, buffer.getvalue())
