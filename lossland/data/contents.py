"""What a reader finds in a file or a folder."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import LosslandError

Arrays = dict[str, np.ndarray]


class Contents(NamedTuple):
    """Raw arrays called x_train, y_train, x_test and y_test, and the names of their columns and labels, if any."""

    arrays: Arrays
    features: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()


def numbered(labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := sorted(set(labels) - numbers.keys()):
        raise LosslandError(f"has the class {unknown[0]!r}, which is not among those of training: {', '.join(classes)}")
    return np.array([numbers[label] for label in labels], np.int32)
