"""Which reader a path needs, and the readers of binary formats."""

import gzip
import math
import re
import tarfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import LosslandError, reading
from ..store.limits import check_claim
from . import images, tables
from .contents import Arrays, Contents

_CIFAR_RECORD = 1 + 3 * 32 * 32
_CIFAR_TRAIN = [f"data_batch_{index}.bin" for index in range(1, 6)]
_CIFAR_TEST = "test_batch.bin"
_IDX_NAME = re.compile(r"(.*?)(train|t10k|test)[-_](images|labels)[-.]idx\d[-.]\w+(\.gz)?")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def read_contents(path: Path, target: str | None, features: Sequence[str], classes: Sequence[str]) -> Contents:
    if path.is_file() and path.suffix.lower() in tables.SUFFIXES:
        return tables.read_table(path, target, features, classes)
    if path.suffix.lower() in (".xls", ".xlsx"):
        raise LosslandError('is a workbook; save its sheet as "CSV UTF-8"')
    if target is not None:
        raise LosslandError(f"--target is for tables, whose names end in {', '.join(tables.SUFFIXES)}")
    if path.is_dir() and not _cifar_batches(path) and not _idx_files(path) and images.holds_classes(path):
        return images.read_images(path, classes)
    return Contents(_binary(path))


def _cifar_batches(folder: Path) -> list[Path]:
    return [*folder.glob("*_batch*.bin"), *folder.glob("cifar-10-batches-bin/*_batch*.bin")]


def _idx_files(folder: Path) -> list[re.Match[str]]:
    return [match for file in sorted(folder.iterdir()) if (match := _IDX_NAME.fullmatch(file.name))]


def _binary(path: Path) -> Arrays:
    if path.is_dir():
        return _folder(path)
    if match := _IDX_NAME.fullmatch(path.name):
        if match[2] != "train":
            raise LosslandError("is a test file; name the training images or the folder, and give --split test")
        return _idx_set(path.parent, prefix=match[1])
    if path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        return _cifar_archive(path)
    if path.suffix == ".bin":
        x, y = _cifar_records(path.name, _read_whole(path))
        return {"x_train": x, "y_train": y}
    return _npz(path)


def _folder(folder: Path) -> Arrays:
    if batches := _cifar_batches(folder):
        return _cifar({file.name: _read_whole(file) for file in batches})
    return _idx_set(folder, prefix=None)


def _read_whole(path: Path) -> bytes:
    check_claim(path.stat().st_size)
    return path.read_bytes()


def _npz(path: Path) -> Arrays:
    arrays: Arrays = {}
    with zipfile.ZipFile(path) as archive:
        check_claim(sum(member.file_size for member in archive.infolist()))
        for member in archive.namelist():
            name = member.lower().removesuffix(".npy")
            if name in arrays:
                raise LosslandError(f"has two arrays called {name}, in different letter cases")
            if re.fullmatch("[xy]_(train|test)", name):
                with archive.open(member) as file:
                    _check_npy_header(file)
                    file.seek(0)
                    arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
    return arrays


def _check_npy_header(file: IO[bytes]) -> None:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    check_claim(math.prod(shape) * dtype.itemsize)


def _cifar_archive(path: Path) -> Arrays:
    contents, claimed = {}, 0
    with tarfile.open(path) as archive:
        for member in archive:
            check_claim(claimed := claimed + member.size)
            name = Path(member.name).name
            if member.isfile() and name in (*_CIFAR_TRAIN, _CIFAR_TEST):
                contents[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
    return _cifar(contents)


def _cifar(contents: dict[str, bytes]) -> Arrays:
    missing = [name for name in _CIFAR_TRAIN if name not in contents]
    if missing:
        raise LosslandError(f"lacks {missing[0]}; expected the binary version of CIFAR-10, not the Python one")
    batches = [_cifar_records(name, contents[name]) for name in _CIFAR_TRAIN]
    arrays = {f"{axis}_train": np.concatenate([b[i] for b in batches]) for i, axis in enumerate("xy")}
    if _CIFAR_TEST in contents:
        arrays["x_test"], arrays["y_test"] = _cifar_records(_CIFAR_TEST, contents[_CIFAR_TEST])
    return arrays


def _cifar_records(name: str, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    if not content or len(content) % _CIFAR_RECORD:
        raise LosslandError(f"{name} is cut off, or not made of CIFAR-10's {_CIFAR_RECORD}-byte records")
    records = np.frombuffer(content, np.uint8).reshape(-1, _CIFAR_RECORD)
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0]


def _idx_set(folder: Path, prefix: str | None) -> Arrays:
    matches = [match for match in _idx_files(folder) if prefix in (None, match[1])]
    if not matches:
        raise LosslandError(
            "holds neither data_batch_1.bin, IDX files such as train-images-idx3-ubyte, nor class folders"
        )
    if len({match[1] for match in matches}) > 1:
        raise LosslandError("holds several IDX data sets; name the training images of one")
    files = {
        f"{'x' if match[3] == 'images' else 'y'}_{'train' if match[2] == 'train' else 'test'}": match[0]
        for match in matches
    }
    for name, usual in [("x_train", "train-images-idx3-ubyte"), ("y_train", "train-labels-idx1-ubyte")]:
        if name not in files:
            raise LosslandError(f"the IDX file {usual} is missing")
    return {name: _idx(folder / file) for name, file in files.items()}


def _idx(path: Path) -> np.ndarray:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    with reading(path, "an IDX file"), opener(path, "rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
            raise LosslandError("not an IDX file: its first bytes are wrong")
        shape, dtype = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist(), np.dtype(_IDX_TYPES[magic[2]])
        size = math.prod(shape) * dtype.itemsize
        check_claim(size)
        content = file.read(size + 1)
        if len(content) != size or len(shape) != magic[3]:
            raise LosslandError(f"cut off or damaged: its header promises {size:,} bytes of data")
        return np.frombuffer(content, dtype).reshape(shape)
