"""What the commands that fill a grid share: its flags, those of sampling, and the report."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import LosslandError
from .inputs import Subject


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
