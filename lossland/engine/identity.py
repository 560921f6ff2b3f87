"""When two traced programs are the same, so that one's compiled code can run the other.

A function's identity does not say: it may read a global that has changed. So programs are compared equation by
equation, with each parameter compared as JAX's own caches compare it. The lowered text would cost more than the
trace, and does not show what only derivatives see, such as `stop_gradient`.
"""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from ..flow import Program, body_of
from ..params import trees
from . import programs

# These hold Python functions that only a derivative or vmap calls.
_WITH_RULES = ("custom_jvp", "custom_vjp", "custom_vmap", "remat")
_JAX = Path(jax.__file__).parent / "_src"
# Where functions have rules that read no global and call no user's function. Not all of JAX's do: see custom_root.
_FIXED_SOURCES = (
    *(str(_JAX / part) for part in ("nn", "numpy", "lax/other.py", "ops/special.py")),
    str(Path(__file__).parents[1] / "nets"),
)


class Identity(NamedTuple):
    """Programs with equal keys compute the same from equal inputs. The key is None if that cannot be known.

    `transformable` says that their derivatives are the same too. `owners` are the inner programs that hold
    arrays of their own, which compiled code would keep alive.
    """

    key: Hashable | None
    transformable: bool
    owners: list[Program]


def identify(program: Program) -> Identity:
    """The arrays that the outermost program closes over count as inputs."""
    found = list(programs.equations(program))
    # Compiled code holds on to the very function that it calls back.
    if programs.calls_back(program):
        return Identity(None, False, [])
    transformable = not any(map(_has_users_rule, found))
    inner = [inner for equation in found for inner in programs.inner_programs(equation)]
    owners = [one for one in inner if getattr(one, "consts", ())]
    settings = repr(jax.config.values)
    return Identity((settings, _structure(program)), transformable, owners)


def _structure(program: Program) -> Hashable:
    body = body_of(program)
    numbers: dict[object, int] = {}

    def define(variables: Any) -> Hashable:
        for variable in variables:
            numbers[variable] = len(numbers)
        return tuple(variable.aval for variable in variables)

    def use(variables: Any) -> Hashable:
        return tuple(_literal(one) if isinstance(one, Literal) else numbers[one] for one in variables)

    steps = [define([*body.constvars, *body.invars])]
    for equation in body.eqns:
        steps.append((equation.primitive, _parameters(equation), use(equation.invars), define(equation.outvars)))
    return (*steps, use(body.outvars))


def _literal(literal: Literal) -> Hashable:
    return literal.aval, _contents(literal.val)


def _contents(constant: Any) -> Hashable:
    if isinstance(constant, jax.Array):
        return trees.digest(constant)
    array = np.asarray(constant)
    return trees.digest(array) if array.ndim else array.tobytes()


def _parameters(equation: JaxprEqn) -> Hashable:
    has_rules = equation.primitive.name.startswith(_WITH_RULES)
    kept = {name: value for name, value in equation.params.items() if not (has_rules and _is_function(value))}
    return repr(equation.ctx), tuple((name, _parameter(value)) for name, value in kept.items())


def _parameter(value: Any) -> tuple[object, ...]:
    if isinstance(value, Program):
        return _structure(value), *map(_contents, getattr(value, "consts", ()))
    if isinstance(value, tuple | list):
        return type(value), *map(_parameter, value)
    return type(value), value


def _is_function(value: object) -> bool:
    return callable(value) or hasattr(value, "call_wrapped")


def _has_users_rule(equation: JaxprEqn) -> bool:
    """Whether a derivative or vmap would call Python that may have changed."""
    name = equation.primitive.name
    if not name.startswith("custom_jvp"):
        return name.startswith(("custom_vjp", "custom_vmap"))
    body = equation.params["call_jaxpr"]
    function, rule = _source(body), _source(equation.params.get("jvp_jaxpr_fun"))
    if not function.place.startswith(_FIXED_SOURCES):
        return True
    if "custom_derivatives" in rule.place:
        # `defjvps` hides whose rule it is. JAX's ReLU is written so, and is too common to give up on.
        return function.name != "relu" or "custom_jvp_call" in programs.primitives(body)
    return not rule.place.startswith(_FIXED_SOURCES)


class _Source(NamedTuple):
    name: str
    place: str


def _source(function: object) -> _Source:
    """Both are empty if this JAX does not say."""
    described = getattr(getattr(function, "jaxpr", function), "debug_info", None)
    name, _, place = getattr(described, "func_src_info", "").partition(" at ")
    return _Source(name, place)
