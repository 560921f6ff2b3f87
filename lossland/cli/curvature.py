"""`lossland spectrum`, `layers` and `map`."""

import glob
from dataclasses import dataclass
from typing import Any, Literal

from .grids import parse_grid
from .inputs import Inputs, Subject


@dataclass(kw_only=True)
class _Curvature(Inputs):
    matrix: Literal["hessian", "gauss_newton"] = "hessian"
    select: tuple[str, ...] = ()
    """Path patterns of the parameters to take instead of the filter weights; '*' takes all."""
    tol: float = 1e-3
    max_products: int = 1000

    def _options(self, subject: Subject, *names: str) -> dict[str, Any]:
        """What all three instruments take, and these flags."""
        import jax

        same = {name: getattr(self, name) for name in ("matrix", "tol", "max_products", *names)}
        own = {"key": jax.random.key(self.seed), "state": subject.state, "select": self._selected(subject)}
        return self.running() | same | own

    def _selected(self, subject: Subject) -> list[str]:
        import lossland as ll

        from ..params import trees

        if not self.select:
            return ll.filter_weights(subject.params, freeze=self.freeze, **subject.for_layout(self.batch_size))
        found = trees.leaves(subject.params)
        marks = zip(found, trees.select(found, self.select), trees.select(found, self.freeze), strict=True)
        return [glob.escape(leaf.path) for leaf, chosen, frozen in marks if chosen and not frozen and leaf.is_float]


@dataclass(kw_only=True)
class Spectrum(_Curvature):
    """Compute the Hessian's extreme eigenvalues, trace and density. The same command continues an interrupted run."""

    k: int = 3
    """How many eigenvalues at each end."""
    ends: Literal["both", "largest", "smallest"] | None = None
    """By default both, or for the Gauss-Newton matrix the largest. One end needs half the memory."""
    trace_probes: int = 32
    """0 leaves the trace out."""
    density_probes: int = 4
    """0 leaves the density out."""

    def __call__(self) -> None:
        import lossland as ll

        subject = self.subject()
        options = self._options(subject, "k", "ends", "trace_probes", "density_probes")
        result = ll.spectrum(subject.loss, subject.params, subject.data, **options)
        print(f"over {result.sizes['parameter']:,} parameters{'' if self.select else ': the filter weights'}")
        for end in [end for end in ("largest", "smallest") if end in result]:
            pairs = zip(result[end].values, result[f"{end}_converged"].values, strict=True)
            print(f"{end}: " + ", ".join(f"{value:.5g}{'' if ok else ' (not converged)'}" for value, ok in pairs))
        if "trace" in result:
            print(f"trace: {result['trace']:.5g} ± {result['trace_stderr']:.2g}")
        print(f"wrote {self.out}")


@dataclass(kw_only=True)
class Layers(_Curvature):
    """Compute each layer's top eigenvalue and trace. The same command continues an interrupted run."""

    trace_probes: int = 32
    """For each layer. 0 leaves the traces out."""

    def __call__(self) -> None:
        import lossland as ll

        subject = self.subject()
        options = self._options(subject, "trace_probes")
        result = ll.curvature_by_layer(subject.loss, subject.params, subject.data, **options)
        table = result[["parameters", "largest", "trace", "trace_stderr"]].to_dataframe()
        print(f"{table.to_string(float_format='{:.4g}'.format)}\nwrote {self.out}")


@dataclass(kw_only=True)
class Map(_Curvature):
    """Compute the extreme eigenvalues over a random plane. The same command continues an interrupted run."""

    x: str = "-1:1:11"
    """START:STOP:COUNT, written as --x=-1:1:11."""
    y: str | None = None
    """The second axis; without it the result is a curve."""

    def __call__(self) -> None:
        grid = parse_grid(self.x, self.y)
        import jax

        import lossland as ll

        subject = self.subject()
        # Those that `lossland surface` takes with this seed.
        layout = subject.for_layout(self.batch_size)
        directions = ll.random_directions(
            jax.random.key(self.seed), subject.params, len(grid), freeze=self.freeze, **layout
        )
        options = self._options(subject) | grid
        result = ll.curvature_map(subject.loss, subject.params, subject.data, directions, axes=subject.axes, **options)
        largest = result["largest"]
        print(f"wrote {self.out}: {largest.size} points, largest eigenvalue {largest.min():.4g} to {largest.max():.4g}")
        print(f"`lossland plot --variable {'ratio' if 'ratio' in result else 'largest'}` draws it")
