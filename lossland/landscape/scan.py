"""The one driver that fills a grid, shows progress, saves and resumes."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ..engine.problem import Problem
from ..errors import FilePath
from ..params import trees
from ..progress import progress_bar
from ..store.journal import PROBED_EXAMPLES, Journal, changed_loss, check_same_loss, open_journal, result_form
from .charts import Slice
from .grids import Grid
from .mover import Mover


class Finding(NamedTuple):
    """Points that are done, and each variable's values there. `steps` is how far that takes the stage."""

    points: np.ndarray
    values: Mapping[str, ArrayLike]
    steps: int


class Stage(NamedTuple):
    """A part of the work with a progress bar of its own."""

    label: str
    total: int
    done: int
    findings: Iterable[Finding]


class Method(Protocol):
    """A way to compute a grid's points. `scratch` names the variables that only an unfinished result holds."""

    scratch: Sequence[str]

    def stages(self, result: xr.Dataset) -> Iterator[Stage]:
        """The work that is left, in order. Each stage is asked for once the last one's findings are in `result`."""


def fingerprint_of(problem: Problem, cut: Slice, grid: Grid) -> dict[str, str]:
    """What decides any method's values on this grid, apart from the loss function."""
    coordinates = trees.digest([grid.coords.get(axis) for axis in "xy"])
    return cut.fingerprint | {"grid": coordinates, "data": problem.data.digest, "precision": problem.workers.precision}


def pending(result: xr.Dataset, points: np.ndarray) -> np.ndarray:
    return points[result["examples"].values.flat[points] == 0]


def scan(
    method: Method,
    blank: xr.Dataset,
    problem: Problem,
    mover: Mover,
    grid: Grid,
    *,
    out: FilePath | None,
    overwrite: bool,
    progress: bool,
) -> xr.Dataset:
    """`blank` filled by `method`, or the same run's file at `out` completed."""
    form = result_form(blank.attrs["kind"], lambda result: int(np.count_nonzero(result["examples"])))
    with open_journal(form, blank, out, overwrite, problem.workers.hosts) as journal:
        result = journal.work
        if out is not None:
            _check_same_loss(journal, problem, mover, grid)
        started = time.monotonic() - result.attrs.get("seconds", 0.0)
        stages = () if result["examples"].all() else method.stages(result)
        for stage in stages:
            with progress_bar(stage.label, stage.total, stage.done, progress) as advance:
                for finding in stage.findings:
                    _enter(result, finding)
                    result.attrs["seconds"] = time.monotonic() - started
                    journal.record(result)
                    advance(finding.steps)
        if any(name in result.variables for name in method.scratch):
            journal.record(result.drop_vars(method.scratch, errors="ignore"))
    return journal.work


def _enter(result: xr.Dataset, finding: Finding) -> None:
    """A finished point keeps its values. Its count of examples marks it so, and is therefore written last."""
    counts = result.variables["examples"].values
    new = counts.flat[finding.points] == 0
    for name in [*(finding.values.keys() - {"examples"}), "examples"]:
        values = np.broadcast_to(finding.values.get(name, 0), new.shape)
        result.variables[name].values.flat[finding.points[new]] = values[new]


def _check_same_loss(journal: Journal[xr.Dataset], problem: Problem, mover: Mover, grid: Grid) -> None:
    """The probe lies at a corner, since different losses may well agree at the origin.

    Hashes cannot always be compared, so an exact point is computed again as well.
    """
    stored, probe = journal.work, np.zeros(0)
    if not problem.data.is_iterator:
        corner = mover.weights(grid.size - 1, problem.workers.home)
        probe = problem.batch_means(np.arange(min(PROBED_EXAMPLES, problem.data.size)), corner)
    check_same_loss(journal, problem, probe)
    exact = (stored["examples"].values == problem.data.size) & np.isfinite(stored["loss"].values)
    order = grid.coarse_to_fine()
    for point in order[exact.flat[order]][-1:]:
        for name, value in zip(problem.names, problem.means_at(mover.everywhere(point)), strict=True):
            if name in stored and not problem.contract.agree(stored[name].values.flat[point], value, scale=0):
                raise changed_loss(journal)
