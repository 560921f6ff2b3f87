"""One function over every combination of depths, seeds and settings."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from ..engine import programs
from ..engine.compiling import Traced, compiled_around
from ..engine.memory import out_of_memory_means
from ..engine.placement import mesh_of, place
from ..engine.workers import Lane, Precision, Workers, lanes_of
from ..errors import LosslandError, LosslandWarning, check_at_least
from ..progress import progress_bar
from ..store.results import provenance

Columns = dict[str, np.ndarray]
Task = Callable[[Lane], Columns]


def sweep(
    f: Callable[..., Any],
    axes: Mapping[str, Iterable[Any]],
    *,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    static: Sequence[str] = (),
    chunk: int | None = None,
    precision: Precision = "highest",
    progress: bool = True,
) -> xr.Dataset:
    """`f(**settings)` for every combination of `axes`, such as `{"depth": [2, 10], "seed": range(100)}`.

    `f` returns an array (stored as "value") or a dict of arrays; `dims` names their own axes and `coords`
    labels those. Numeric settings are traced, so `f` compiles once and is vmapped over `chunk` runs at a
    time, by default as many as fit in 64 MiB a core. Runs do not affect one another, and those that are not
    finite are counted in a warning.

    `f` compiles anew for each value of a setting that is not a number, is named in `static`, or is a whole
    number that decides a shape, such as a ConvNet's depth. On a CPU, convolutions and matrix
    factorisations are not vmapped.
    """
    values = {name: _as_axis(list(given)) for name, given in axes.items()}
    for name, array in (values or {"a sweep's axes": np.array([])}).items():
        if array.ndim != 1 or not array.size:
            raise LosslandError(f"{name} must be a list of one or more values")
    if unknown := set(static) - set(values):
        raise LosslandError(f"static names {unknown.pop()!r}, which is not among the axes")
    check_at_least(1, chunk=1 if chunk is None else chunk)
    fixed = [name for name, array in values.items() if name in static or array.dtype.kind not in "iuf"]
    total = math.prod(map(len, values.values()))
    with (
        Workers(lanes_of(None), precision) as workers,
        progress_bar("sweep", total, show=progress) as advance,
        out_of_memory_means("give a smaller chunk"),
    ):
        try:
            outputs, order = _run(f, values, fixed, chunk, workers, advance)
        except TypeError:  # How JAX refuses a traced value as a shape or a condition.
            whole = [name for name, array in values.items() if array.dtype.kind in "iu" and name != "seed"]
            outputs, order = _run(f, values, [*dict.fromkeys(fixed + whole)], chunk, workers, advance)
    failed = np.any([~np.isfinite(array).reshape(total, -1).all(1) for array in outputs.values()], axis=0)
    if failed.any():
        message = f"{failed.sum()} of {total} runs gave NaN or infinite values"
        warnings.warn(message, LosslandWarning, stacklevel=2)
    variables = {}
    for name, array in outputs.items():
        own = (dims or {}).get(name, [f"{name}_{axis}" for axis in range(array.ndim - 1)])
        variables[name] = ((*order, *own), array.reshape(*(len(values[axis]) for axis in order), *array.shape[1:]))
    result = xr.Dataset(variables, {**values, **(coords or {})}, provenance("sweep", values, precision))
    return result.transpose(*values, ...)


def _as_axis(values: list[Any]) -> np.ndarray:
    # NumPy would turn the numbers of a list that also holds text into text.
    return np.array(values, object if len({isinstance(value, str) for value in values}) > 1 else None)


def _run(
    f: Callable[..., Any],
    values: Columns,
    fixed: list[str],
    chunk: int | None,
    workers: Workers,
    advance: Callable[[int], None],
) -> tuple[Columns, list[str]]:
    """Outputs with one row a run, and the order in which the rows go through the axes."""
    traced = [name for name in values if name not in fixed]
    meshes = np.meshgrid(*(values[name] for name in traced), indexing="ij")
    columns = {name: mesh.ravel() for name, mesh in zip(traced, meshes, strict=True)}

    def tasks() -> Iterator[Task]:
        for combination in itertools.product(*(values[name].tolist() for name in fixed)):
            yield from _tasks(partial(f, **dict(zip(fixed, combination, strict=True))), columns, chunk, workers)

    parts = []
    for part in workers.in_order(lambda task, lane: task(lane), tasks()):
        parts.append(part)
        advance(len(next(iter(part.values()))))
    for name in parts[0]:
        if len({part[name].shape[1:] for part in parts}) > 1:
            raise LosslandError(f"the shape of {name} differs between settings; pad it, or sweep them apart")
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, fixed + traced


def _tasks(f: Callable[..., Any], columns: Columns, chunk: int | None, workers: Workers) -> list[Task]:
    def named(settings: dict[str, Any]) -> dict[str, Any]:
        output = f(**settings)
        output = output if isinstance(output, Mapping) else {"value": output}
        return {name: jnp.asarray(value) for name, value in output.items()}

    runs = max(map(len, columns.values()), default=1)
    one = Traced(named, {name: column[0] for name, column in columns.items()})
    program, mesh = one.program, mesh_of([], programs.meshes(one.program))
    if mesh is not None or (workers.on_cpu and programs.calls_lapack(program, batched=True)):
        workers.take_turns()
    loops = [equation for equation in programs.equations(program) if equation.primitive.name == "scan"]
    if workers.on_cpu and any(programs.convolves(loop.params["jaxpr"]) for loop in loops):

        def untraced(run: int, _: Lane) -> Columns:
            # Given plain numbers, `train` steps from Python, which spares it the CPU's slow looped kernel.
            outputs = named({name: column[run].item() for name, column in columns.items()})
            return {name: np.asarray(value)[None] for name, value in outputs.items()}

        return [partial(untraced, run) for run in range(runs)]

    unfit_for_vmap = workers.on_cpu and (programs.convolves(program) or programs.calls_lapack(program))
    size = 1 if unfit_for_vmap or mesh else min(chunk or _fitting_chunk(one, runs, workers), runs)

    def many(constants: list[jax.Array], settings: dict[str, jax.Array]) -> dict[str, jax.Array]:
        if size == 1:
            outputs = one(constants, {name: column[0] for name, column in settings.items()})
            return {name: value[None] for name, value in outputs.items()}
        return jax.vmap(partial(one, constants))(settings)

    def settings_from(start: int, lane: Lane) -> dict[str, jax.Array]:
        # The last chunk repeats its last run, so that it needs no compilation of its own.
        rows = np.minimum(np.arange(start, start + size), runs - 1)
        return place({name: column[rows] for name, column in columns.items()}, lane)

    ready = {}
    for lane in lanes_of(None, mesh) if mesh else workers.lanes[: math.ceil(runs / size)]:
        constants = place(one.constants, lane)
        name = "sweep", size, jax.tree.structure(one.outputs)
        ready[lane] = partial(compiled_around(one, name, many, (constants, settings_from(0, lane)), lane), constants)

    def from_run(start: int, lane: Lane) -> Columns:
        lane = lane if lane in ready else next(iter(ready))
        outputs = ready[lane](settings_from(start, lane))
        return {name: np.asarray(value)[: runs - start] for name, value in outputs.items()}

    return [partial(from_run, start) for start in range(0, runs, size)]


def _fitting_chunk(one: Traced, runs: int, workers: Workers) -> int:
    """As many runs as fit a worker's memory, and then as few as give each worker the same number of chunks."""
    footprint = sum(map(programs.size_in_bytes, programs.intermediates(one.program)))
    fitting = max(1, workers.schedule.sweep_bytes // max(footprint, 1))
    chunks_each = math.ceil(runs / (workers.count * fitting))
    return math.ceil(runs / (workers.count * chunks_each))
