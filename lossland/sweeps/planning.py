"""Which of a sweep's axes can be traced without changing any result. The others get Python values."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..engine import programs
from ..engine.casts import check_integers
from ..engine.compiling import Traced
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

    def in_python(self, run: int) -> dict[str, np.ndarray]:
        """One run as the loop has it, with a first axis of length 1."""
        return {name: np.asarray(value)[None] for name, value in _named(self.function(**self.settings(run))).items()}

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
        with _keeping_generators() as has_drawn:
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
        return {name: jnp.asarray(value) for name, value in found.items()}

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
    return one if is_as_in_python(one.program, columns) else None


def _is_repeatable(group: Group, one: Traced) -> bool:
    with suppress(Exception):
        return len({trees.digest(programs.constants(trace.program)) for trace in (one, _trace(group))}) == 1
    return False


@contextmanager
def _keeping_generators() -> Iterator[Callable[[], bool]]:
    """Put back the global generators of Python and NumPy. Meanwhile, tell whether they were used."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield lambda: random.getstate() != python or trees.digest(np.random.get_state()) != trees.digest(numpy)
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
