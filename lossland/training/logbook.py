"""The records of a run that is driven from Python."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..engine.compiling import Traced, compiled
from ..engine.convolutions import fit_for_loops, options_for
from ..engine.loops import fold
from ..engine.programs import size_in_bytes
from ..params.trees import PyTree, Tensor, Whole
from .recording import STEP, Moment, Records
from .steps import TracedRun

# XLA gets new scratch memory for every call, which for a Hessian costs as much as two products. So moments wait, and
# are measured together.
_MOST_WAITING, _WAITING_BYTES = 16, 2**27


class Logbook:
    """Room for `total` records, of which a resumed run has some, and the measures' memories."""

    def __init__(self, traced: TracedRun, total: int, stored: Mapping[str, Tensor], memories: PyTree) -> None:
        shapes = traced.measure.outputs[0] if total else {}
        self._table = {name: np.zeros((total, *like.shape), like.dtype) for name, like in shapes.items()}
        self._traced, self._total, self._filled, self.memories = traced, total, len(stored.get(STEP, ())), memories
        for name, rows in stored.items():
            self._table[name][: self._filled] = rows
        moment_bytes = sum(map(size_in_bytes, jax.tree.leaves(traced.start.outputs)))
        self._capacity = max(1, min(_MOST_WAITING, total, _WAITING_BYTES // moment_bytes))
        self._waiting: list[Moment] = []
        self._measure: Callable[..., PyTree] | None = None

    @property
    def records(self) -> Mapping[str, Tensor]:
        return OrderedDict((name, rows[: self._filled]) for name, rows in self._table.items())

    @property
    def is_behind(self) -> bool:
        return bool(self._waiting)

    def add(self, moment: Moment) -> None:
        self._waiting.append(moment._replace(step=np.int32(moment.step)))  # type: ignore[arg-type]
        if len(self._waiting) in (self._capacity, self._total - self._filled):
            self._catch_up()

    def _catch_up(self) -> None:
        first, count = self._waiting[0], len(self._waiting)
        if not self._filled:
            self.memories = compiled(self._traced.remember, [first])(first)
        arguments = self._waiting + [first] * (self._capacity - count), np.int32(count), self.memories
        if self._measure is None:
            together = Traced(fit_for_loops(partial(_measured, self._traced.measure)), *arguments)
            self._measure = compiled(together, arguments, options=options_for(together.program))
        found, self.memories = self._measure(*arguments)
        for name, rows in found.items():
            self._table[name][self._filled : self._filled + count] = np.asarray(rows)[:count]
        self._filled, self._waiting = self._filled + count, []


def _measured(measure: Traced, moments: list[Moment], count: Whole, memories: PyTree) -> tuple[Records, PyTree]:
    """The first `count` moments in turn."""
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *moments)
    blank = jax.tree.map(lambda like: jnp.zeros((len(moments), *like.shape), like.dtype), measure.outputs[0])

    def one(index: Whole, carry: tuple[Records, PyTree]) -> tuple[Records, PyTree]:
        found, memories = measure(measure.constants, jax.tree.map(lambda leaf: leaf[index], stacked), carry[1])
        return jax.tree.map(lambda rows, row: rows.at[index].set(row), carry[0], found), memories

    return fold(one, (blank, memories), count, len(moments))
