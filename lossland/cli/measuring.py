"""`lossland surface` and `lossland spectrum`."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..errors import LosslandError
from ..store.files import check_new, check_writable
from .inputs import Inputs, Problem, parse_range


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

    def __call__(self) -> None:
        ranges = {axis: parse_range(axis, text) for axis, text in [("x", self.x), ("y", self.y)] if text is not None}
        import jax
        import numpy as np

        import lossland as ll

        from ..landscape.grids import check_grid_size
        from ..landscape.sampling import check_tolerances

        check_grid_size(*(count for *_, count in ranges.values()))
        check_tolerances(self.rtol, self.atol)
        problem = self.problem()
        grid: dict[str, Any] = {axis: np.linspace(*numbers) for axis, numbers in ranges.items()}
        directions = self._directions(problem, len(grid))
        if self.save_directions:
            path = check_writable(self.save_directions, ".h5")
            check_new(path, self.overwrite or _holds(path, directions, problem.net))
        result = ll.surface(
            problem.loss,
            problem.params,
            problem.data,
            directions,
            **grid,
            state=problem.state,
            batch_size=self.batch_size,
            rtol=self.rtol,
            atol=self.atol,
            strata=problem.strata,
            key=jax.random.key(self.seed),
            out=self.out,
            overwrite=self.overwrite,
            precision=self.precision,
            notes=self.notes(),
        )
        if self.save_directions and jax.process_index() == 0:
            ll.save_directions(directions, self.save_directions, problem.net)
        loss = result["loss"]
        print(
            f"wrote {self.out}: {loss.size} points, loss {loss.min():.4g} to {loss.max():.4g}, "
            f"{result['examples'].mean():.0f} examples a point"
        )

    def _directions(self, problem: Problem, count: int) -> tuple[Any, ...]:
        import jax

        import lossland as ll

        from ..store.torch_names import parameter_names

        if self.directions or self.save_directions:
            parameter_names(problem.net)
        if self.directions is None:
            key = jax.random.key(self.seed)
            return ll.random_directions(
                key, problem.params, count, norm=self.norm, axes=problem.axes, freeze=self.freeze
            )
        if self.freeze or self.norm != "filter":
            raise LosslandError("--directions are used as they are, so --norm and --freeze cannot be given")
        directions = ll.load_directions(self.directions, problem.net)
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
    """Compute the Hessian's extreme eigenvalues, trace and density, over the filter weights."""

    k: int = 3
    """How many eigenvalues at each end."""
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

        from ..params import trees
        from ..params.layout import roles

        check_new(self.out, self.overwrite)
        problem = self.problem()
        found = trees.leaves(problem.params)
        if self.select:
            frozen = trees.select(found, self.freeze)
            taken = [a and not b for a, b in zip(trees.select(found, self.select), frozen, strict=True)]
        else:
            taken = [role.filter_axes is not None for role in roles(problem.params, problem.axes, self.freeze)]
        same = ("k", "tol", "max_products", "trace_probes", "density_probes", "batch_size", "precision")
        result = ll.spectrum(
            problem.loss,
            problem.params,
            problem.data,
            key=jax.random.key(self.seed),
            state=problem.state,
            select=[glob.escape(leaf.path) for leaf, yes in zip(found, taken, strict=True) if yes and leaf.is_float],
            notes=self.notes(),
            **{name: getattr(self, name) for name in same},
        )
        if jax.process_index() == 0:
            ll.save(result, self.out)
        print(f"over {result.sizes['parameter']:,} parameters{'' if self.select else ': the filter weights'}")
        for end in ("largest", "smallest"):
            pairs = zip(result[end].values, result[f"{end}_converged"].values, strict=True)
            print(f"{end}: " + ", ".join(f"{value:.5g}{'' if ok else ' (not converged)'}" for value, ok in pairs))
        if "trace" in result:
            print(f"trace: {result['trace']:.5g} ± {result['trace_stderr']:.2g}")
        print(f"wrote {self.out}")
