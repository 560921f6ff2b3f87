"""Whether a program's arithmetic on a sweep's settings gives what Python's would.

Python computes `10**e`, `n * n` or `1 - beta` exactly or in float64, where JAX has 32 bits and other rules. So those
steps are replayed both ways, for every run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from ..flow import Flow, Program, body_of, shape_of

# A few steps' worth of float32's rounding.
_RTOL = 2e-6
_STEPS: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "and": lambda one, other: one.astype(int) & other.astype(int),
    "ceil": np.ceil,
    "convert_element_type": np.asarray,
    "div": np.divide,
    "eq": np.equal,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "pow": np.power,
    "rem": np.fmod,
    "round": np.rint,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "shift_left": lambda number, places: number * 2**places,
    "shift_right_arithmetic": lambda number, places: number // 2**places,
    "sign": np.sign,
    "square": np.square,
    "sub": np.subtract,
    "xor": lambda one, other: one.astype(int) ^ other.astype(int),
}


@dataclass(frozen=True, eq=False)
class _Number:
    """A scalar in each run, or in all, as Python and as JAX would have it. Both are held in float64."""

    in_python: np.ndarray
    in_jax: np.ndarray


def is_as_in_python(program: Program, columns: Sequence[np.ndarray | None]) -> bool:
    """`columns` has each input's value in every run, if it is a number."""
    replay, variables = _Replay(), body_of(program).invars
    with np.errstate(all="ignore"):
        pairs = zip(columns, variables, strict=True)
        inputs = [None if column is None else replay.number(column, column, variable) for column, variable in pairs]
        replay.through(program, inputs)
    return replay.agrees


def _may_differ(equation: JaxprEqn, numbers: Sequence[_Number]) -> bool:
    """Whether this step on a setting may stand for one that Python or NumPy does otherwise."""
    name, result = equation.primitive.name, equation.outvars[0]
    kind = getattr(getattr(result.aval, "dtype", None), "kind", "")
    # JAX raises to a whole power bit by bit, which is wrong for a negative one, and its True + True is True.
    if name in ("shift_right_logical", "or"):
        return True
    # A NumPy array would have had 64 bits.
    is_large = max(np.abs(number.in_python).max() for number in numbers) >= 2**24
    return bool(shape_of(result)) and ((name == "mul" and kind in ("i", "u")) or (name in ("add", "sub") and is_large))


class _Replay(Flow[_Number | None]):
    agrees = True

    def number(self, in_python: Any, in_jax: Any, variable: Any) -> _Number | None:
        """Cast to the variable's type."""
        dtype = variable.aval.dtype
        if shape_of(variable) or getattr(dtype, "kind", "") not in ("b", "i", "u", "f"):
            return None
        in_python, in_jax = np.asarray(in_python, float), np.asarray(in_jax, float)
        if dtype.kind != "f":
            in_python = in_python != 0 if dtype.kind == "b" else np.trunc(in_python)
        number = _Number(in_python.astype(float), in_jax.astype(dtype).astype(float))
        rtol = _RTOL * (dtype.kind == "f")
        if number.in_python.ndim and not np.allclose(number.in_jax, number.in_python, rtol, 0, equal_nan=True):
            self.agrees = False
        return number

    def constant(self, variable: Any, value: Any) -> _Number | None:
        is_real = not shape_of(variable) and getattr(variable.aval.dtype, "kind", "") in ("b", "i", "u", "f")
        return self.number(value, value, variable) if is_real else None

    def join(self, one: _Number | None, other: _Number | None) -> _Number | None:
        return one if one is other else None

    def operation(self, equation: JaxprEqn, facts: Sequence[_Number | None]) -> list[_Number | None]:
        name, numbers = equation.primitive.name, [fact for fact in facts if fact is not None]
        step = (lambda base: base ** equation.params["y"]) if name == "integer_pow" else _STEPS.get(name)
        if any(number.in_python.ndim for number in numbers) and _may_differ(equation, numbers):
            self.agrees = False
        if step is None or len(numbers) < len(facts):
            return [None] * len(equation.outvars)
        in_python, in_jax = step(*(one.in_python for one in numbers)), step(*(one.in_jax for one in numbers))
        return [self.number(in_python, in_jax, equation.outvars[0])]
