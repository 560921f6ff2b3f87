"""`lossland surface`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..errors import LosslandError
from ..store.files import Output, check_new, check_writable
from .grids import Sampling, parse_grid, report
from .inputs import Inputs, Subject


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
