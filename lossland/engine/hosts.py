"""What the processes of one job tell each other."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

Arrays = dict[str, np.ndarray]


class Hosts(NamedTuple):
    """This process's place among all. Every host must make the same exchanges, in the same order."""

    rank: int = 0
    total: int = 1

    def gather(self, arrays: Mapping[str, np.ndarray]) -> list[Arrays]:
        """Every host's named arrays, bit for bit."""
        if self.total == 1:
            return [dict(arrays)]
        message = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
        lengths = multihost_utils.process_allgather(np.int32(len(message)))
        # Few distinct sizes mean few compilations.
        padded = np.frombuffer(message.ljust(1 << int(lengths.max()).bit_length(), b"\0"), np.uint8)
        rows = np.asarray(multihost_utils.process_allgather(padded))
        return [safetensors.numpy.load(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True)]

    def sum(self, array: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.sum([found["term"] for found in self.gather({"term": array})], axis=0)

    def share(self, count: int) -> range:
        """This host's part of `range(count)`."""
        return range(count * self.rank // self.total, count * (self.rank + 1) // self.total)


ALONE = Hosts()


def of_this_job() -> Hosts:
    return Hosts(jax.process_index(), jax.process_count())
