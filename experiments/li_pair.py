"""Li et al.'s two trained ResNet-56s, for the experiments that measure them too."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import lossland as ll

from .common import KINDS, BranchStudy, Split

LI_MODELS = {"plain": "resnet56_noshort", "residual": "resnet56"}
LI_PREPROCESSING: dict[str, Any] = {"mean": (125.3, 123.0, 113.9), "std": (63.0, 62.1, 66.7)}
# The pair is given, so its error of measurement is taken over this many batches, which share no image.
BATCHES = 5
OVER_BATCHES = "batches of images, for these two nets"
_IMAGE = (32, 32, 3)


def li_nets(folder: Path | None, data: Split) -> dict[str, ll.Checkpoint]:
    """From this folder, or else as they were fetched."""
    if data[0].shape[1:] != _IMAGE:
        raise ll.MissingData(f"Li et al.'s nets need CIFAR-10's 32x32 colour images; got {data[0].shape[1:]}")
    nets = {}
    for kind in KINDS:
        name = LI_MODELS[kind]
        if folder is None:
            path = ll.fetched(f"{name}.t7")
        else:
            files = [Path(folder).expanduser() / f"{name}{suffix}" for suffix in (".safetensors", ".t7")]
            path = next(filter(Path.exists, files), files[0])
        nets[kind] = ll.load_checkpoint(path, model=name, **LI_PREPROCESSING)
        nets[kind].check_data(data)
    return nets


@dataclass(frozen=True)
class PairStudy(BranchStudy):
    """A study that can also measure Li et al.'s pair."""

    li_pair: bool = False
    """Also measure Li et al.'s two ResNet-56s, as `lossland fetch li2018` gave them."""
    checkpoints: Path | None = None
    """The same, from this folder with resnet56 and resnet56_noshort."""
    li_data: Path | None = None
    """CIFAR-10 or a part of it, for that pair. By default --data if that holds such images, or else as fetched."""

    def pair(self, split: str, images: int) -> tuple[dict[str, ll.Checkpoint], list[Split]] | None:
        """The two nets, and BATCHES batches of at most so many images. None unless they were asked for."""
        if not (self.li_pair or self.checkpoints or self.li_data):
            return None
        # Not self.dataset, which numbers the classes afresh and may hold out training images for testing.
        source = self.li_data or (self.data if self.train[0].shape[1:] == _IMAGE else "cifar10")
        data = ll.load_data(ll.fetched("cifar-10-binary.tar.gz") if source == "cifar10" else source)
        if getattr(data, split) is None:
            raise ll.LosslandError(f"{source} has no test split; give --li-data with one, for Li et al.'s pair")
        x, y = getattr(data, split)
        images = min(images, len(y) // BATCHES)
        rows = np.random.default_rng(self.seed).permutation(len(y))[: BATCHES * images].reshape(BATCHES, -1)
        return li_nets(self.checkpoints, data.train), [(x[chosen], y[chosen]) for chosen in rows]
