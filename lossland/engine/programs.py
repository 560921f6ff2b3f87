"""What a traced JAX program contains, read without running it."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.extend.core.primitives import closed_call_p
from jax.sharding import Mesh

from ..flow import Program, body_of

Function = TypeVar("Function", bound=Callable[..., Any])
_LAPACK = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "schur", "svd", "triangular_solve", "tridiagonal_solve"}
# An operation on tiny arrays still has to be started, which takes at least as long as reading this much.
_LEAST_TRAFFIC = 2**14
_NARROW_TYPES = {"bfloat16", "float16"}


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...


def size_in_bytes(array: Shaped) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def inner_programs(equation: JaxprEqn) -> Iterator[Program]:
    """The bodies of a loop, a branch or a call."""
    for value in equation.params.values():
        yield from _programs_in(value)


def _programs_in(value: object) -> Iterator[Program]:
    if isinstance(value, Program):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _programs_in(item)


def equations(program: Program) -> Iterator[JaxprEqn]:
    """Every equation, those inside loops, branches and calls included."""
    for equation in program.eqns:
        yield equation
        for inner in inner_programs(equation):
            yield from equations(inner)


def primitives(program: Program) -> set[str]:
    return {equation.primitive.name for equation in equations(program)}


def convolves(program: Program) -> bool:
    return "conv_general_dilated" in primitives(program)


def calls_back(program: Program) -> bool:
    """Whether running the program runs Python."""
    return any("callback" in name for name in primitives(program))


def narrow_types(program: Program) -> set[str]:
    return {array.dtype.name for array in intermediates(program)} & _NARROW_TYPES


def precision(program: Program) -> str | None:
    """The least that a product of the program asks for: highest, high, default, or an algorithm's name."""
    found = set()
    for equation in equations(program):
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            asked = equation.params["precision"] or jax.lax.Precision.DEFAULT
            found |= {
                getattr(one, "name", str(one)).lower() for one in (asked if isinstance(asked, tuple) else [asked])
            }
            found |= {array.dtype.name for array in _arrays(equation.invars)} & _NARROW_TYPES
    return least_precision(found)


def least_precision(found: Iterable[str | None]) -> str | None:
    ranks = {"highest": 3, "high": 2, "default": 1}
    return min(sorted(filter(None, found)), key=lambda name: ranks.get(name, 0), default=None)


def calls_lapack(program: Program, batched: bool = False) -> bool:
    """On a CPU, a batched LAPACK kernel waits inside XLA's thread pool for that same pool.

    Enough of them at once deadlock it (seen with jaxlib 0.10.2), so they are neither batched nor overlapped.
    """
    calls = [equation for equation in equations(program) if equation.primitive.name in _LAPACK]
    return any(not batched or len(_arrays(call.invars)[0].shape) > 2 for call in calls)


def constants(program: ClosedJaxpr) -> list[Any]:
    """The values that tracing wrote into the program."""
    inputs = (variable for equation in equations(program) for variable in equation.invars)
    buried = [constant for equation in equations(program) for constant in buried_constants(equation)]
    values = [*program.consts, *buried, *(variable.val for variable in inputs if isinstance(variable, Literal))]
    return [value if isinstance(value, jax.Array) else np.asarray(value) for value in values]


def meshes(program: ClosedJaxpr) -> Iterator[Mesh]:
    """The meshes of the arrays that the program closes over, and of its sharding constraints."""
    holders: list[Any] = [getattr(constant, "sharding", None) for constant in program.consts]
    for equation in equations(program):
        holders.append(equation.params.get("sharding"))
        holders.append(equation.params.get("mesh"))
        holders += [getattr(constant, "sharding", None) for constant in buried_constants(equation)]
    for holder in holders:
        mesh = getattr(holder, "mesh", holder)
        if isinstance(mesh, Mesh):
            yield mesh


def buried_constants(equation: JaxprEqn) -> list[Any]:
    """The arrays that a jitted function inside the program closes over."""
    return [constant for inner in inner_programs(equation) for constant in getattr(inner, "consts", ())]


def _edited(program: Any, edit: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """The program, or any parameter of an equation, with each equation edited, the innermost first."""
    if isinstance(program, Jaxpr):
        inner = [one.replace(params={k: _edited(v, edit) for k, v in one.params.items()}) for one in program.eqns]
        return program.replace(eqns=list(map(edit, inner)))
    if isinstance(program, ClosedJaxpr):
        return program.replace(jaxpr=_edited(program.jaxpr, edit))
    return tuple(_edited(one, edit) for one in program) if type(program) is tuple else program


def _as_call(equation: JaxprEqn, program: ClosedJaxpr) -> JaxprEqn:
    return equation.replace(primitive=closed_call_p, params={"call_jaxpr": program})


def without_reverse_rules(program: ClosedJaxpr) -> ClosedJaxpr:
    """With each `custom_vjp` function as a plain call."""
    return _edited(
        program, lambda one: _as_call(one, one.params["call_jaxpr"]) if one.primitive.name == "custom_vjp_call" else one
    )


def rewriting(function: Function, replacement: Callable[[JaxprEqn], Callable[..., Any] | None]) -> Function:
    """The function, with each operation that `replacement` gives another function for done by that."""

    def edit(equation: JaxprEqn) -> JaxprEqn:
        if (other := replacement(equation)) is None:
            return equation
        shapes = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in _arrays(equation.invars)]
        return _as_call(equation, jax.make_jaxpr(other)(*shapes))

    def rewritten(*arguments: Any) -> Any:
        program, outputs = jax.make_jaxpr(partial(function), return_shape=True)(*arguments)
        if any(map(replacement, equations(program))):
            program = _edited(program, edit)
        found = jax.core.eval_jaxpr(program.jaxpr, program.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(outputs), found)

    return cast(Function, rewritten)


def inputs(program: Program) -> list[Shaped]:
    return _arrays(body_of(program).invars)


def readers(program: Program) -> list[set[str]]:
    """For each input, the operations that read it. One that is returned as it is has the reader "return"."""
    body = body_of(program)
    found: dict[int, set[str]] = {id(variable): set() for variable in body.invars}
    for name, atoms in [("return", body.outvars), *((one.primitive.name, one.invars) for one in body.eqns)]:
        for atom in atoms:
            found.get(id(atom), set()).add(name)
    return list(found.values())


def intermediates(program: Program) -> Iterator[Shaped]:
    """The shape and type of every array that the program computes."""
    for equation in equations(program):
        yield from _arrays(equation.outvars)


def operands(program: Program) -> Iterator[Shaped]:
    """The shape and type of every array that the program reads, which leaves out results that nothing uses."""
    for equation in equations(program):
        yield from _arrays(equation.invars)


def traffic(program: Program) -> int:
    """The bytes that one run reads before any fusing: a rough measure of its running time."""
    total = 0
    for equation in program.eqns:
        inside = sum(map(traffic, inner_programs(equation)))
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        read = sum(map(size_in_bytes, _arrays(equation.invars)))
        total += repeats * inside or max(read, _LEAST_TRAFFIC)
    return total


def _arrays(variables: Any) -> list[Shaped]:
    return [variable.aval for variable in variables if hasattr(variable.aval, "shape")]
