"""How much a file may claim to hold before it is unpacked."""

from typing import Any

import h5py

from ..errors import LosslandError

MAX_BYTES = 8 * 2**30


def check_claim(size: int) -> None:
    if size > MAX_BYTES:
        raise LosslandError(f"claims {size / 2**30:,.1f} GiB of data; the limit is {MAX_BYTES // 2**30} GiB")


def check_hdf5(file: h5py.File) -> None:
    sizes = []

    def note(_: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            sizes.append((item.size or 0) * item.dtype.itemsize)

    file.visititems(note)
    check_claim(sum(sizes))
