"""Programs that call Python back, run as compiled pieces with the callbacks between them.

XLA would run two callbacks at once, and on threads that a callback needs in order to read its own arguments. With few
cores that never ends. A callback inside a branch stays compiled: libraries put one there to raise their errors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from ..errors import LosslandError
from ..flow import CALLS, Program, body_of, scan_counts, shape_of
from . import programs

Run = Callable[[Sequence[Any]], Sequence[Any]]
_CALLBACKS = ("debug_callback", "io_callback", "pure_callback")


def needs_pieces(program: Program) -> bool:
    return any(map(_reaches_callback, program.eqns))


def _reaches_callback(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    is_entered = name in CALLS or name in ("scan", "while")
    return name in _CALLBACKS or (is_entered and any(map(needs_pieces, programs.inner_programs(equation))))


def in_pieces(program: Program) -> Run:
    """A function from the program's flat inputs to its flat outputs."""
    body, pieces, start = body_of(program), list[tuple[Sequence[Any], Sequence[Any], Run]](), 0
    for in_python, group in groupby(body.eqns, _reaches_callback):
        equations = list(group)
        start += len(equations)
        if in_python:
            pieces += [(equation.invars, equation.outvars, _in_python(equation)) for equation in equations]
        else:
            piece = _cut_out(body, equations, body.eqns[start:])
            pieces.append((piece.invars, piece.outvars, jax.jit(partial(_evaluate, piece))))

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        known = dict(zip([*body.constvars, *body.invars], [*getattr(program, "consts", ()), *inputs], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [_as(atom.val, atom) if isinstance(atom, Literal) else known[atom] for atom in atoms]

        for takes, gives, piece in pieces:
            known.update(zip(gives, piece(read(takes)), strict=True))
        return read(body.outvars)

    return run


def _as(values: Any, variable: Any) -> np.ndarray:
    return np.array(values, variable.aval.dtype).reshape(shape_of(variable))


def _evaluate(piece: Jaxpr, inputs: Sequence[Any]) -> Sequence[Any]:
    return jax.core.eval_jaxpr(piece, (), *inputs)


def _cut_out(body: Jaxpr, equations: list[JaxprEqn], later: Sequence[JaxprEqn]) -> Jaxpr:
    def variables(atoms: list[Any]) -> dict[Any, None]:
        return dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal))

    made = variables([atom for equation in equations for atom in equation.outvars])
    used = variables([atom for equation in equations for atom in equation.invars])
    needed = variables([*body.outvars, *(atom for equation in later for atom in equation.invars)])
    takes, gives = [one for one in used if one not in made], [one for one in made if one in needed]
    names = body.debug_info.with_unknown_names()
    return Jaxpr((), takes, gives, equations, debug_info=names)


def _in_python(equation: JaxprEqn) -> Run:
    name, params = equation.primitive.name, equation.params
    if name in _CALLBACKS:
        return partial(_call_back, equation)
    if name == "while":
        return partial(_while, equation, in_pieces(params["cond_jaxpr"]), in_pieces(params["body_jaxpr"]))
    body = in_pieces(next(programs.inner_programs(equation)))
    return partial(_scan, equation, body) if name == "scan" else body


def _call_back(equation: JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    arguments = [jnp.asarray(one) for one in inputs]
    results = jax.tree.leaves(equation.params["callback"](*arguments)) or ()
    found, promised = [np.shape(one) for one in results], list(map(shape_of, equation.outvars))
    if promised and found != promised:
        raise LosslandError(f"a callback in the loss returned the shapes {found}, but promised {promised}")
    return [_as(result, one) for result, one in zip(results, equation.outvars, strict=False)]


def _while(equation: JaxprEqn, condition: Run, body: Run, inputs: Sequence[Any]) -> Sequence[Any]:
    tested = equation.params["cond_nconsts"]
    fixed = tested + equation.params["body_nconsts"]
    carry = inputs[fixed:]
    while (going := np.asarray(condition([*inputs[:tested], *carry])[0])).any():
        # Under vmap, each example has its own condition.
        pairs = zip(body([*inputs[tested:fixed], *carry]), carry, strict=True)
        carry = [new if going.all() else _where(going, new, old) for new, old in pairs]
    return carry


def _where(going: np.ndarray, new: Any, old: Any) -> Any:
    return jnp.where(going.reshape(going.shape + (1,) * (np.ndim(new) - going.ndim)), new, old)


def _scan(equation: JaxprEqn, body: Run, inputs: Sequence[Any]) -> Sequence[Any]:
    fixed, carried = scan_counts(equation)
    carry, order = inputs[fixed : fixed + carried], -1 if equation.params["reverse"] else 1
    columns: list[list[Any]] = [[] for _ in equation.outvars[carried:]]
    for turn in range(equation.params["length"])[::order]:
        results = body([*inputs[:fixed], *carry, *(rows[turn] for rows in inputs[fixed + carried :])])
        carry = results[:carried]
        for column, result in zip(columns, results[carried:], strict=True):
            column.append(result)
    stacked = zip(columns, equation.outvars[carried:], strict=True)
    return [*carry, *(_as(column[::order], one) for column, one in stacked)]
