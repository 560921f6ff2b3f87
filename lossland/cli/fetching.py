"""`lossland fetch`."""

from dataclasses import dataclass
from typing import Literal

import tyro


@dataclass
class Fetch:
    """Download CIFAR-10, or that and Li et al.'s two ResNet-56s. No other command uses the network."""

    name: tyro.conf.Positional[Literal["cifar10", "li2018"]]
    mirror: str | None = None
    """The address of a folder that holds the same files."""
    seed: int = 0
    """Unused: fetching is not random."""

    def __call__(self) -> None:
        import lossland as ll

        print(*ll.fetch(self.name, mirror=self.mirror), sep="\n")
