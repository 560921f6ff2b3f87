"""Which of a sweep's axes can be traced without changing any result. The others get Python values."""

import inspect
import itertools
import math
import pickle
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..engine import programs
from ..engine.casts import check_integers
from ..engine.compiling import Traced
from ..errors import LosslandError
from ..params import trees
from ..params.trees import Tensor
from .arithmetic import is_as_in_python
from .axes import Axis


class Group(NamedTuple):
    """Runs that differ only along `traced` axes. `places` has each run's index on every axis."""

    function: Callable[..., Any]
    axes: Mapping[str, Axis]
    places: dict[str, np.ndarray]
    traced: tuple[str, ...] = ()

    @property
    def runs(self) -> int:
        return len(next(iter(self.places.values())))

    def settings(self, run: int) -> dict[str, Any]:
        return {name: axis.values[self.places[name][run]] for name, axis in self.axes.items()}

    def columns(self, runs: np.ndarray | slice = slice(None)) -> dict[str, Tensor]:
        return {name: self.axes[name].column[self.places[name][runs]] for name in self.traced}  # type: ignore[index]

    def only(self, runs: Sequence[int]) -> "Group":
        return self._replace(places={name: held[list(runs)] for name, held in self.places.items()})

    def in_python(self, run: int) -> dict[str, np.ndarray]:
        """One run as the loop has it, with a first axis of length 1."""
        try:
            output = _named(self.function(**self.settings(run)))
            return {name: np.asarray(value)[None] for name, value in output.items()}
        except (jax.errors.UnexpectedTracerError, jax.errors.TracerArrayConversionError) as error:
            raise LosslandError(
                "the function keeps JAX values from call to call, in a cache or a sequence of keys; make them afresh "
                "before the sweep, and take keys from a setting, or name every axis in static"
            ) from error

    def split(self, traced: Sequence[str]) -> Iterator["Group"]:
        """A group for each combination of the axes that are traced no longer, in the loop's order."""
        fixed = [name for name in self.traced if name not in traced]
        sizes = [len(self.axes[name].values) for name in (*fixed, *traced)]
        order = np.arange(self.runs).reshape([len(self.axes[name].values) for name in self.traced])
        order = order.transpose([self.traced.index(name) for name in (*fixed, *traced)])
        for runs in order.reshape(math.prod(sizes[: len(fixed)]), -1):
            yield self._replace(places={name: held[runs] for name, held in self.places.items()}, traced=tuple(traced))


def _named(output: Any) -> Mapping[str, Any]:
    return output if isinstance(output, Mapping) else {"value": output}


def all_runs(function: Callable[..., Any], axes: Mapping[str, Axis]) -> Group:
    indices = np.indices([len(axis.values) for axis in axes.values()]).reshape(len(axes), -1)
    return Group(function, axes, dict(zip(axes, indices, strict=True)), tuple(axes))


def plan(group: Group, traceable: Sequence[str]) -> Iterator[tuple[Group, Traced | None]]:
    """As few groups as can be, each with its function traced. Without that, its runs are plain calls."""
    for traced in _choices(group, traceable):
        parts = group.split(traced)
        first = next(parts)
        with _keeping_generators(group.function) as has_drawn:
            one = _faithful_trace(first)
            # Noise from NumPy would be drawn once, and be the same in every run.
            is_noisy = one is not None and (has_drawn() or not _is_repeatable(first, one))
        if is_noisy:
            break
        if one is not None:
            yield first, one
            for part in parts:
                yield from plan(part, traced)
            return
    yield group, None


def _choices(group: Group, traceable: Sequence[str]) -> list[tuple[str, ...]]:
    """Those that leave the fewest programs to compile come first."""
    counts = range(len(traceable), 0, -1)
    choices = itertools.chain.from_iterable(itertools.combinations(traceable, count) for count in counts)
    return sorted(choices, key=lambda names: -math.prod(len(group.axes[name].values) for name in names))


def _trace(group: Group) -> Traced:
    given = group.settings(0)

    def outputs(traced: dict[str, Any]) -> dict[str, jax.Array]:
        found = _named(group.function(**given | traced))
        for name, value in found.items():
            check_integers(value, name)
        # JAX would sort a plain dict.
        return OrderedDict((name, jnp.asarray(value)) for name, value in found.items())

    # As Python numbers, so that they promote as the loop's do.
    firsts = group.columns(np.arange(1))
    return Traced(
        outputs, {name: one.item() if isinstance(one, np.ndarray) else one[0] for name, one in firsts.items()}
    )


def _faithful_trace(group: Group) -> Traced | None:
    """A function may refuse a traced value in any way. An error of its own comes again with Python values."""
    try:
        one = _trace(group)
    except Exception:
        return None
    columns = [column if isinstance(column, np.ndarray) else None for column in jax.tree.leaves(group.columns())]
    # A setting that the program never reads went into a name or a test of its type, if it was used at all.
    is_read = all(programs.readers(one.program))
    return one if is_read and is_as_in_python(one.program, columns) else None


def _is_repeatable(group: Group, one: Traced) -> bool:
    try:
        return len({trees.digest(programs.constants(trace.program)) for trace in (one, _trace(group))}) == 1
    except Exception:
        return False


@contextmanager
def _keeping_generators(function: Callable[..., Any]) -> Iterator[Callable[[], bool]]:
    """Put back the global generators and those that the function names. Meanwhile, tell whether they were used."""
    reached = inspect.getclosurevars(function) if inspect.isfunction(function) else None
    named = [*reached.nonlocals.values(), *reached.globals.values()] if reached else []
    keepers: list[Any] = [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state)]
    keepers += [(one.get_state, one.set_state) for one in named if isinstance(one, np.random.RandomState)]
    for bits in (one.bit_generator for one in named if isinstance(one, np.random.Generator)):
        keepers.append((partial(getattr, bits, "state"), partial(setattr, bits, "state")))
    states = [get() for get, _ in keepers]
    try:
        yield lambda: pickle.dumps([get() for get, _ in keepers]) != pickle.dumps(states)
    finally:
        for (_, put), state in zip(keepers, states, strict=True):
            put(state)
