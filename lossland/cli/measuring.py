"""`lossland surface`, and what other commands share with it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..errors import LosslandError
from ..store.files import Output, check_new, check_writable
from .inputs import Inputs, Subject


def parse_grid(x: str | None, y: str | None) -> dict[str, Any]:
    """The x= and y= that were given."""
    ranges = {axis: _parse_range(axis, text) for axis, text in [("x", x), ("y", y)] if text is not None}
    import numpy as np

    from ..landscape.grids import check_grid_size

    check_grid_size(*(count for *_, count in ranges.values()))
    return {axis: np.linspace(*numbers) for axis, numbers in ranges.items()}


def _parse_range(flag: str, text: str) -> tuple[float, float, int]:
    try:
        start, stop, count = (kind(part) for kind, part in zip((float, float, int), text.split(":"), strict=True))
    except ValueError:
        raise LosslandError(f"--{flag} must be START:STOP:COUNT, as in --{flag}=-1:1:51; got {text!r}") from None
    if not math.isfinite(stop - start) or count < 1 or not (start == stop if count == 1 else start < stop):
        raise LosslandError(f"--{flag}={text} needs START < STOP and COUNT > 1, or START = STOP and COUNT = 1")
    return start, stop, int(count)


@dataclass(kw_only=True)
class Sampling:
    rtol: float | None = None
    """Sample examples until the standard error is at most atol + rtol*|loss|. Exact by default."""
    atol: float | None = None
    refine: int = 0
    """Add this many points where their neighbours predict the loss worst. It may be given for a finished file."""

    def sampling(self, subject: Subject, seed: int) -> dict[str, Any]:
        import jax

        tolerance = {"rtol": self.rtol, "atol": self.atol, "strata": subject.strata, "key": jax.random.key(seed)}
        return tolerance | {"refine": self.refine, "axes": subject.axes}


def report(result: Any, out: Path) -> None:
    loss = result["loss"]
    print(
        f"wrote {out}: {loss.size} points, loss {loss.min():.4g} to {loss.max():.4g}, "
        f"{result['examples'].mean():.0f} examples per point"
    )


@dataclass(kw_only=True)
class Surface(Inputs, Sampling):
    """Compute the loss along a line or over a plane. The same command continues an interrupted run."""

    x: str = "-1:1:51"
    """START:STOP:COUNT, written as --x=-1:1:51."""
    y: str | None = None
    """The second axis; without it the result is a curve."""
    directions: Path | None = None
    """A direction file of Li et al.'s code, instead of random directions."""
    norm: Literal["filter", "layer", "weight", "none"] = "filter"
    """How random directions are scaled."""
    save_directions: Path | None = None
    """Write a resnet's directions for Li et al.'s code (.h5)."""
    reuse: Path | None = None
    """An earlier result whose points are not computed again, as when zooming in."""

    def __call__(self) -> None:
        grid = parse_grid(self.x, self.y)
        import jax

        import lossland as ll

        from ..landscape.sampling import Tolerance

        Tolerance.given(self.rtol, self.atol)
        subject = self.subject()
        directions = self._directions(subject, len(grid))
        if self.save_directions:
            path = check_writable(self.save_directions, ".h5")
            check_new(path, self.overwrite or _holds(path, directions, subject.net))
            direction_file = Output(path)
        options = grid | self.running() | self.sampling(subject, self.seed)
        reuse = ll.load(self.reuse) if self.reuse else None
        result = ll.surface(
            subject.loss, subject.params, subject.data, directions, state=subject.state, reuse=reuse, **options
        )
        if self.save_directions and jax.process_index() == 0:
            direction_file.write(lambda path: ll.save_directions(directions, path, subject.net))
        report(result, self.out)

    def _directions(self, subject: Subject, count: int) -> tuple[Any, ...]:
        import jax

        import lossland as ll

        from ..store.torch_names import parameter_names

        if self.directions or self.save_directions:
            parameter_names(subject.net)
        if self.directions is None:
            key = jax.random.key(self.seed)
            layout = subject.for_layout(self.batch_size)
            return ll.random_directions(key, subject.params, count, norm=self.norm, freeze=self.freeze, **layout)
        if self.freeze or self.norm != "filter":
            raise LosslandError("--directions are used as they are, so --norm and --freeze cannot be given")
        directions = ll.load_directions(self.directions, subject.net)
        if len(directions) < count:
            raise LosslandError(f"{self.directions} has no ydirection, which --y needs")
        return directions[:count]


def _holds(path: Path, directions: tuple[Any, ...], net: Any) -> bool:
    import lossland as ll

    from ..params.trees import digest

    try:
        return digest(ll.load_directions(path, net)) == digest(directions)
    except LosslandError:
        return False
