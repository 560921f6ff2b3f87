"""A group of a sweep's runs as tasks for the workers."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from ..engine import programs
from ..engine.compiling import Traced, compiled_around
from ..engine.placement import mesh_of, place
from ..engine.workers import Lane, Workers, lanes_of
from .planning import Group

# A program of up to this many steps, and no loop, takes under a second to run without compiling.
_CHEAP_STEPS = 64
# Training and deep nets amplify the rounding by which a batched run differs from a plain one.
_AMPLIFIED_ROUNDING = 0.05


class Part(NamedTuple):
    """Some runs' indices on each axis, and their outputs. `is_traced` if the trace gave them, and not plain calls."""

    places: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    is_traced: bool = False


Task = Callable[[Lane], Part]


def tasks_of(
    group: Group, one: Traced | None, chunk: int | None, workers: Workers, is_checked: bool = False
) -> Iterator[Task]:
    if one is not None and workers.on_cpu and _convolves_in_a_loop(one):
        # Given plain numbers, `train` steps from Python, which spares it the CPU's slow looped kernel.
        yield from (partial(_in_python, group, run) for run in range(group.runs))
    elif one is not None and (tasks := _checked(group, one, chunk, workers, is_checked)):
        yield from tasks
    else:
        # In the caller's thread and in order, since the function may not be pure.
        for run in range(group.runs):
            yield partial(done, _in_python(group, run))


def done(part: Part, _: Lane) -> Part:
    return part


def _in_python(group: Group, run: int, _: Lane | None = None) -> Part:
    return Part(group.only([run]).places, group.in_python(run))


def _convolves_in_a_loop(one: Traced) -> bool:
    loops = [equation for equation in programs.equations(one.program) if equation.primitive.name == "scan"]
    return any(programs.convolves(loop.params["jaxpr"]) for loop in loops)


def _checked(group: Group, one: Traced, chunk: int | None, workers: Workers, is_checked: bool) -> list[Task] | None:
    """Compiled tasks, unless a plain run differs, as for a function that looks at a setting's type or text.

    A costly function gets one such run, or none if its settings are only seeds.
    """
    steps = [equation.primitive.name for equation in programs.equations(one.program)]
    is_cheap = len(steps) <= _CHEAP_STEPS and not {"scan", "while"} & set(steps)
    are_seeds = all(name.startswith("random_") for names in programs.readers(one.program) for name in names)
    ends, rtol = ((0, -1), 1e-4) if is_cheap else (() if are_seeds else (0,), _AMPLIFIED_ROUNDING)
    if _needs_turns(one, workers):
        workers.take_turns()
    if is_checked:
        return _compiled(group, one, chunk, workers)
    # Meanwhile, since compiling leaves a core free.
    plain = [workers.start(partial(_in_python, group, end % group.runs)) for end in ends]
    tasks = _compiled(group, one, chunk, workers)
    # A chunk for each worker, so that none waits for the check.
    started = {
        index: workers.start(tasks[index])
        for index in {*range(min(workers.count, len(tasks))), *(end % len(tasks) for end in ends)}
    }
    for index, future in started.items():
        tasks[index] = partial(done, future.result())
    for end, looped in zip(ends, plain, strict=True):
        part = started[end % len(tasks)].result()
        # A function may also be written for traced settings alone.
        with suppress(AttributeError, TypeError):
            wanted, found = looped.result().outputs, part.outputs
            if wanted.keys() != found.keys() or not all(_close(wanted[k], found[k][[end]], rtol) for k in wanted):
                return None
    return tasks


def _needs_turns(one: Traced, workers: Workers) -> bool:
    on_mesh = mesh_of([], programs.meshes(one.program)) is not None
    return on_mesh or programs.calls_back(one.program) or (workers.on_cpu and programs.calls_lapack(one.program, True))


def _close(one: np.ndarray, other: np.ndarray, rtol: float) -> bool:
    sizes = np.abs(one.astype(complex))
    atol = rtol * sizes[np.isfinite(sizes)].max(initial=0)
    return one.shape == other.shape and np.allclose(one.astype(complex), other, rtol, atol, equal_nan=True)


def _compiled(group: Group, one: Traced, chunk: int | None, workers: Workers) -> list[Task]:
    runs, program, mesh = group.runs, one.program, mesh_of([], programs.meshes(one.program))
    slow_in_vmap = workers.on_cpu and (programs.convolves(program) or programs.calls_lapack(program))
    one_by_one = slow_in_vmap or mesh or programs.calls_back(program)
    size = 1 if one_by_one else min(chunk or _fitting_chunk(one, runs, workers), runs)

    def many(constants: list[jax.Array], settings: dict[str, jax.Array]) -> dict[str, jax.Array]:
        if size == 1:
            outputs = one(constants, {name: column[0] for name, column in settings.items()})
            return jax.tree.map(lambda value: value[None], outputs)
        return jax.vmap(partial(one, constants))(settings)

    def settings_from(start: int, lane: Lane) -> dict[str, jax.Array]:
        # The last chunk repeats its last run, so that it needs no compilation of its own.
        return place(group.columns(np.minimum(np.arange(start, start + size), runs - 1)), lane)

    ready = {}
    for lane in lanes_of(None, mesh) if mesh else workers.lanes[: math.ceil(runs / size)]:
        constants = place(one.constants, lane)
        name = "sweep", size, jax.tree.structure(one.outputs)
        ready[lane] = partial(compiled_around(one, name, many, (constants, settings_from(0, lane)), lane), constants)

    def from_run(start: int, lane: Lane) -> Part:
        lane = lane if lane in ready else next(iter(ready))
        outputs = ready[lane](settings_from(start, lane))
        places = {name: held[start : start + size] for name, held in group.places.items()}
        return Part(
            places, {name: np.asarray(value)[: runs - start] for name, value in outputs.items()}, is_traced=True
        )

    return [partial(from_run, start) for start in range(0, runs, size)]


def _fitting_chunk(one: Traced, runs: int, workers: Workers) -> int:
    """As many runs as fit a worker's memory, and then as few as give each worker the same number of chunks."""
    footprint = sum(map(programs.size_in_bytes, programs.intermediates(one.program)))
    fitting = max(1, workers.schedule.sweep_bytes // max(footprint, 1))
    chunks_each = math.ceil(runs / (workers.count * fitting))
    return math.ceil(runs / (workers.count * chunks_each))
