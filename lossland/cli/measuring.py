"""`lossland surface` and `lossland spectrum`."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..errors import LosslandError
from ..store.files import Output, check_new, check_writable
from .inputs import Inputs, Subject, parse_range


@dataclass(kw_only=True)
class Surface(Inputs):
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
    rtol: float | None = None
    """Sample examples until the standard error is at most atol + rtol*|loss|. Exact by default."""
    atol: float | None = None
    reuse: Path | None = None
    """An earlier result whose points are not computed again, as when zooming in."""
    refine: int = 0
    """Add this many points where their neighbours predict the loss worst. It may be given for a finished file."""

    def __call__(self) -> None:
        ranges = {axis: parse_range(axis, text) for axis, text in [("x", self.x), ("y", self.y)] if text is not None}
        import jax
        import numpy as np

        import lossland as ll

        from ..landscape.grids import check_grid_size
        from ..landscape.sampling import Tolerance

        check_grid_size(*(count for *_, count in ranges.values()))
        Tolerance.given(self.rtol, self.atol)
        subject = self.subject()
        grid: dict[str, Any] = {axis: np.linspace(*numbers) for axis, numbers in ranges.items()}
        directions = self._directions(subject, len(grid))
        if self.save_directions:
            path = check_writable(self.save_directions, ".h5")
            check_new(path, self.overwrite or _holds(path, directions, subject.net))
            direction_file = Output(path)
        result = ll.surface(
            subject.loss,
            subject.params,
            subject.data,
            directions,
            **grid,
            state=subject.state,
            axes=subject.axes,
            batch_size=self.batch_size,
            rtol=self.rtol,
            atol=self.atol,
            strata=subject.strata,
            key=jax.random.key(self.seed),
            reuse=ll.load(self.reuse) if self.reuse else None,
            refine=self.refine,
            out=self.out,
            overwrite=self.overwrite,
            precision=self.precision,
            notes=self.notes(),
        )
        if self.save_directions and jax.process_index() == 0:
            direction_file.write(lambda path: ll.save_directions(directions, path, subject.net))
        loss = result["loss"]
        print(
            f"wrote {self.out}: {loss.size} points, loss {loss.min():.4g} to {loss.max():.4g}, "
            f"{result['examples'].mean():.0f} examples a point"
        )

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


@dataclass(kw_only=True)
class Spectrum(Inputs):
    """Compute the Hessian's extreme eigenvalues, trace and density. The same command continues an interrupted run."""

    k: int = 3
    """How many eigenvalues at each end."""
    ends: Literal["both", "largest", "smallest"] = "both"
    """One end needs half the memory."""
    select: tuple[str, ...] = ()
    """Path patterns of the parameters to take instead of the filter weights; '*' takes all."""
    tol: float = 1e-3
    max_products: int = 1000
    trace_probes: int = 32
    """0 leaves the trace out."""
    density_probes: int = 4
    """0 leaves the density out."""

    def __call__(self) -> None:
        import jax

        import lossland as ll

        from ..landscape.directions import read_roles
        from ..params import trees

        subject = self.subject()
        found = trees.leaves(subject.params)
        if self.select:
            frozen = trees.select(found, self.freeze)
            taken = [a and not b for a, b in zip(trees.select(found, self.select), frozen, strict=True)]
        else:
            roles = read_roles(subject.params, freeze=self.freeze, **subject.for_layout(self.batch_size))
            taken = [role.filter_axes is not None for role in roles]
        same = ("k", "ends", "tol", "max_products", "trace_probes", "density_probes", "batch_size", "precision")
        result = ll.spectrum(
            subject.loss,
            subject.params,
            subject.data,
            key=jax.random.key(self.seed),
            state=subject.state,
            select=[glob.escape(leaf.path) for leaf, yes in zip(found, taken, strict=True) if yes and leaf.is_float],
            out=self.out,
            overwrite=self.overwrite,
            notes=self.notes(),
            **{name: getattr(self, name) for name in same},
        )
        print(f"over {result.sizes['parameter']:,} parameters{'' if self.select else ': the filter weights'}")
        for end in ("largest", "smallest") if self.ends == "both" else (self.ends,):
            pairs = zip(result[end].values, result[f"{end}_converged"].values, strict=True)
            print(f"{end}: " + ", ".join(f"{value:.5g}{'' if ok else ' (not converged)'}" for value, ok in pairs))
        if "trace" in result:
            print(f"trace: {result['trace']:.5g} ± {result['trace_stderr']:.2g}")
        print(f"wrote {self.out}")
