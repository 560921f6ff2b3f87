"""`lossland list` and `lossland run`."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal

import tyro

from ..errors import LosslandError, MissingData

# By name, since this package is laid out as experiments/ in a checkout.
_PACKAGE = "lossland.experiments"


@dataclass
class List:
    """List the experiments."""

    def __call__(self) -> None:
        for name, question in import_module(_PACKAGE).QUESTIONS.items():
            print(f"{name:15}{question}")


@dataclass
class Run:
    """Run an experiment, and write DIR/NAME.{nc,json,txt,png,pdf}, with further figures as NAME-2.png and so on."""

    name: tyro.conf.Positional[str]
    """An experiment from `lossland list`, or `all`."""
    preset: Literal["smoke", "default", "paper"] = "default"
    """Seconds, minutes on two cores, or the paper's own scale."""
    out: Path = Path("results")
    """The folder to write to."""
    data: Path | None = None
    """CIFAR-10 or a part of it, for the experiments that can use it."""
    checkpoints: Path | None = None
    """The folder with Li et al.'s resnet56 and resnet56_noshort, for the experiments that can use them."""
    skip: tuple[str, ...] = ()
    """Experiments that `all` leaves out."""
    figure_width: float | None = None
    """In inches. By default 5.5, a page's text width."""
    seed: int = 0

    def __call__(self) -> None:
        runner = import_module(f"{_PACKAGE}.runner")
        for path in (self.data, self.checkpoints):
            if path is not None and not path.exists():
                raise LosslandError(f"{path}: no such file or folder")
        for name in self.skip:
            runner.module_of(name)
        names = [name for name in runner.QUESTIONS if name not in self.skip] if self.name == "all" else [self.name]
        options = {"seed": self.seed, "data": self.data, "checkpoints": self.checkpoints, "scratch": self.out}
        left_out = []
        for name in names:
            try:
                runner.run(name, runner.configure(name, self.preset, **options), self.out, self.figure_width)
            except MissingData as lack:
                if self.name != "all":
                    raise
                left_out.append(f"left out {name}: {lack}")
        print(*left_out, sep="\n", end="\n" * bool(left_out))
