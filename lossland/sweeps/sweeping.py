"""`sweep`, and its result."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..engine import programs
from ..engine.memory import out_of_memory_means
from ..engine.workers import Precision, Workers, lanes_of
from ..errors import LosslandError, LosslandWarning, check_counts
from ..progress import progress_bar
from ..store.results import provenance
from .axes import Axis, axes_of
from .keeping import kept_tasks
from .planning import all_runs, plan
from .running import Part, Task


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
    labels those. The values are those of a Python loop, to float32's rounding. Those that are not finite are counted
    in a warning. An axis of keys or other arrays is labelled 0, 1, 2 and so on.

    Numbers and keys are traced, so `f` compiles once and is vmapped over `chunk` runs at a time, by default as many
    as fit in 64 MiB per core. `f` gets Python values instead, and compiles anew for each, along an axis that is in
    `static`, holds other things, decides a shape or a branch, or enters arithmetic that 32 bits would spoil. If it
    draws from NumPy's generators, it is called run by run. On a CPU, convolutions and matrix factorisations are not
    vmapped.

    >>> def final_loss(rate, seed):
    ...     return ll.train(loss, data, ll.Recipe(20, learning_rate=rate), jax.random.key(seed)).losses[-1]
    >>> ll.sweep(final_loss, {"rate": [0.01, 0.1], "seed": range(3)})["value"].dims
    ('rate', 'seed')
    """
    found = axes_of(axes)
    static = [static] if isinstance(static, str) else static
    if unknown := set(static) - set(found):
        raise LosslandError(f"static names {unknown.pop()!r}, which is not among the axes")
    check_counts(1, chunk=1 if chunk is None else chunk)
    everything, parts, precisions = all_runs(f, found), list[Part](), list[str | None]()

    def tasks() -> Iterator[Task]:
        traceable = [name for name, axis in found.items() if name not in static and axis.column is not None]
        for group, one in plan(everything, traceable):
            precisions.append(programs.precision(one.program) if one else precision)
            yield from kept_tasks(group, one, chunk, workers)

    with (
        Workers(lanes_of(None), precision) as workers,
        progress_bar("sweep", everything.runs, show=progress) as advance,
        out_of_memory_means("give a smaller chunk"),
    ):
        for part in workers.in_order(lambda task, lane: task(lane), tasks()):
            parts.append(part)
            advance(len(next(iter(part.places.values()))))
    outputs = _assembled(parts, found)
    failed = np.any([~np.isfinite(array).reshape(everything.runs, -1).all(1) for array in outputs.values()], axis=0)
    if failed.any():
        message = f"{failed.sum()} of {everything.runs} runs gave NaN or infinite values"
        warnings.warn(message, LosslandWarning, stacklevel=2)
    variables = {}
    for name, array in outputs.items():
        own = (dims or {}).get(name, [f"{name}_{axis}" for axis in range(array.ndim - len(found))])
        variables[name] = ((*found, *own), array)
    labels = {name: (name, axis.labels) for name, axis in found.items()}
    settings = {name: axis.values for name, axis in found.items()}
    attributes = provenance("sweep", settings, programs.least_precision(precisions) or precision)
    return xr.Dataset(variables, {**labels, **(coords or {})}, attributes)


def _assembled(parts: Sequence[Part], axes: Mapping[str, Axis]) -> dict[str, np.ndarray]:
    """Each output with the sweep's axes first."""
    if len({frozenset(part.outputs) for part in parts}) > 1:
        raise LosslandError("the function returns other names for other settings; sweep them apart")
    shape = [len(axis.values) for axis in axes.values()]
    places = [np.concatenate([part.places[name] for part in parts]) for name in axes]
    order, outputs = np.argsort(np.ravel_multi_index(places, shape)), {}
    for name in parts[0].outputs:
        if len({part.outputs[name].shape[1:] for part in parts}) > 1:
            raise LosslandError(f"the shape of {name} differs between settings; pad it, or sweep them apart")
        rows = np.concatenate([part.outputs[name] for part in parts])[order]
        # Python's whole numbers may be beyond any type of NumPy's.
        outputs[name] = rows.astype(float if rows.dtype == object else rows.dtype).reshape(*shape, *rows.shape[1:])
    return outputs
