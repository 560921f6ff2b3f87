"""Data sets: the embedded digits, MNIST-1D, and files as people save them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from ..engine.casts import survives_float32
from ..errors import FilePath, LosslandError, check_choice, reading
from .mnist1d import mnist1d_arrays
from .readers import read_contents

Channels = Literal["first", "last"]
Split = tuple[np.ndarray, np.ndarray]
DIGITS_TRAIN_SIZE = 1536


@dataclass(frozen=True)
class Data:
    """Each split is (x, y). Images are (N, height, width, channels), in the units of the file.

    y is (N,) int32 for class labels, and (N, outputs) float32 for anything else. Numbers that float32 would spoil
    stay float64. `features` and `classes` name a table's columns and the labels, if the source does.
    """

    train: Split
    test: Split | None = None
    features: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()


def load_data(
    source: FilePath = "digits",
    *,
    channels: Channels | None = None,
    target: str | None = None,
    features: Sequence[str] = (),
    classes: Sequence[str] = (),
) -> Data:
    """A data set by name, or an .npz, a table, folders of images, CIFAR-10's archive or IDX files.

    `"digits"` has 1,536 + 261 real 8x8 images. `"mnist1d"` (Greydanus and Kobak) has 16,000 + 4,000 signals of 40
    numbers; it is generated offline at first use, and then kept in the cache.

    `channels` says where the channel axis is, when the shape does not. `target` names a table's column to predict.
    Pass the training data's `features` and `classes` to order the columns and number the labels as they were there.

    >>> [array.shape for array in ll.load_data("digits").test]
    [(261, 8, 8, 1), (261,)]
    """
    if source == "digits" and target is None:
        return _digits()
    if source == "mnist1d" and target is None:
        arrays = mnist1d_arrays()
        return Data(_split(arrays, "train", None), _split(arrays, "test", None))
    with reading(source, "a data set (.npz, a table, images, CIFAR-10 binary or IDX)") as path:
        arrays, features, classes = read_contents(path, target, features, classes)
        channels = "last" if classes else channels
        test = _split(arrays, "test", channels) if {"x_test", "y_test"} & arrays.keys() else None
        data = Data(_split(arrays, "train", channels), test, features, classes)
        if data.test and data.test[0].shape[1:] != data.train[0].shape[1:]:
            raise LosslandError(f"x_test has shape {data.test[0].shape} but x_train {data.train[0].shape}")
        return data


@cache
def _digits() -> Data:
    from sklearn.datasets import load_digits

    digits = load_digits()
    # The set is ordered by writer. RandomState's stream is frozen, so the split never changes.
    order = np.random.RandomState(0).permutation(len(digits.target))
    x, y = digits.images[order, :, :, None].astype(np.uint8), digits.target[order].astype(np.int32)
    x.flags.writeable = y.flags.writeable = False
    return Data((x[:DIGITS_TRAIN_SIZE], y[:DIGITS_TRAIN_SIZE]), (x[DIGITS_TRAIN_SIZE:], y[DIGITS_TRAIN_SIZE:]))


def _split(arrays: dict[str, np.ndarray], split: str, channels: Channels | None) -> Split:
    for name in (f"x_{split}", f"y_{split}"):
        if name not in arrays:
            raise LosslandError(
                f"has no array {name}; name the arrays x_train and y_train, and optionally x_test and y_test"
            )
        array = arrays[name]
        if array.dtype.kind not in "buif" or not array.ndim or not array.size:
            raise LosslandError(f"{name} must hold numbers; got {array.dtype} of shape {array.shape}")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise LosslandError(f"{name} holds NaN or infinite values")
    x, y = arrays[f"x_{split}"], arrays[f"y_{split}"]
    if len(x) != len(y):
        raise LosslandError(f"x_{split} has {len(x)} examples but y_{split} has {len(y)}")
    x = _channels_last(x, channels)
    return np.ascontiguousarray(x, np.uint8 if x.dtype == np.uint8 else _float_type(x)), _targets(y)


def _float_type(array: np.ndarray) -> type:
    return np.float32 if np.can_cast(array.dtype, np.float32) or survives_float32(array) else np.float64


def _channels_last(x: np.ndarray, channels: Channels | None) -> np.ndarray:
    if x.ndim != 4:
        if x.ndim > 4:
            raise LosslandError(f"examples must be vectors or images; got an array of shape {x.shape}")
        return x if x.ndim == 2 else x[..., None]
    if channels is None:
        first, middle, last = x.shape[1:]
        # Channels are few, or else the two equal axes are the picture's.
        clues = [(first <= 4, last <= 4), (first in (1, 3), last in (1, 3)), (middle == last, first == middle)]
        verdicts = {is_first for is_first, is_last in clues if is_first != is_last}
        if len(verdicts) != 1:
            raise LosslandError(
                f"images of shape {x.shape[1:]} could have their channels first or last; say with --channels"
            )
        channels = "first" if verdicts.pop() else "last"
    check_choice("channels", channels, ("first", "last"))
    return x.transpose(0, 2, 3, 1) if channels == "first" else x


def _targets(y: np.ndarray) -> np.ndarray:
    y = y.reshape(len(y), -1).astype(np.float64)
    if y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        return y.argmax(1).astype(np.int32)
    if y.shape[1] == 1 and (y == y.round()).all() and np.abs(y).max() < 2**31:
        return y[:, 0].astype(np.int32)
    return y.astype(_float_type(y))
