"""Whether a loss is a mean over examples, as far as its program proves that.

The program was traced with a multiple of PROBE_SIZE examples, so the axes that hold examples show by their length.
A proof holds for all weights and all data, which no trial does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from ..flow import COPIES, ELEMENTWISE, REDUCTIONS, Flow, Program, body_of, names, shape_of
from ..params.trees import is_key
from . import programs
from .schedule import PROBE_SIZE

_ALONG_ONE_AXIS = {"concatenate": "dimension", "sort": "dimension", "top_k": "axis"} | dict.fromkeys(
    ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split", "unstack"), "axis"
)
_REARRANGING = COPIES | names("broadcast_in_dim reshape squeeze transpose")
_LINEAR = _REARRANGING | names("add add_any concatenate neg real reduce_sum slice split stack sub unstack")
_CURVED = names(
    "abs clamp exp exp2 expm1 integer_pow log log1p logistic max min pow reduce_max reduce_min rsqrt sqrt square tanh"
)


@dataclass(frozen=True)
class Dependence:
    """How an array depends on the batch and the weights.

    `pooled`: it was summed over the examples. `degree`: it grows with this power of the batch size. `curved`: it is
    a function, other than a linear one, of sums that the weights change, so no data make it a mean. `unproven`:
    examples may affect each other, which a trial must settle.
    """

    on_weights: bool = False
    pooled: bool = False
    degree: int = 0
    curved: bool = False
    unproven: bool = False


def dependences(probe: Program, other: Program, ratio: float, weights: int) -> list[Dependence]:
    """Of each output. `other` is the same function traced with `ratio` times fewer examples.

    The first `weights` inputs are the weights.
    """
    degrees = _degrees(probe, other, ratio)
    inputs = [Dependence(on_weights=slot < weights) for slot in range(len(body_of(probe).invars))]
    found = _Prover(degrees or {}).through(probe, inputs)
    return found if degrees is not None else [replace(one, degree=0, unproven=True) for one in found]


def _degrees(probe: Program, other: Program, ratio: float) -> dict[int, int | None] | None:
    """For each constant that differs between the two traces, by its `id`: the power of the batch size that it is.

    None if the programs differ in more than their constants.
    """
    steps = [[equation.primitive for equation in programs.equations(program)] for program in (probe, other)]
    mine, theirs = _constants(probe), _constants(other)
    if steps[0] != steps[1] or len(mine) != len(theirs) or ratio == 1:
        return None
    degrees: dict[int, int | None] = {}
    for value, twin in zip(mine, theirs, strict=True):
        if value is twin or _equal(value, twin):
            continue
        is_number = np.ndim(value) == np.ndim(twin) == 0 and not is_key(value)
        fitting = (power for power in (1, -1) if is_number and np.isclose(value, float(twin) * ratio**power, 1e-6, 0))
        degrees[id(value)] = next(fitting, None)
    return degrees


def _constants(program: Program) -> list[Any]:
    equations = list(programs.equations(program))
    nested = [program, *(inner for equation in equations for inner in programs.inner_programs(equation))]
    atoms = [atom for equation in equations for atom in equation.invars]
    atoms += [atom for one in nested for atom in body_of(one).outvars]
    closed_over = [value for one in nested for value in getattr(one, "consts", ())]
    return closed_over + [atom.val for atom in atoms if isinstance(atom, Literal)]


def _equal(one: Any, other: Any) -> bool:
    one, other = (np.asarray(jax.random.key_data(value) if is_key(value) else value) for value in (one, other))
    return one.shape == other.shape and one.tobytes() == other.tobytes()


def _holds_examples(size: int) -> bool:
    return size > 0 and size % PROBE_SIZE == 0


def _example_axes(variable: Any) -> list[int]:
    return [axis for axis, size in enumerate(shape_of(variable)) if _holds_examples(size)]


class _Prover(Flow[Dependence]):
    def __init__(self, degrees: dict[int, int | None]) -> None:
        self._degrees = degrees

    def constant(self, variable: Any, value: Any) -> Dependence:
        degree = self._degrees.get(id(value), 0)
        return Dependence(degree=degree or 0, unproven=degree is None or bool(_example_axes(variable)))

    def join(self, one: Dependence, other: Dependence) -> Dependence:
        return _combined([one, other], one.degree, unproven=one.degree != other.degree)

    def chosen_by(self, fact: Dependence, condition: Dependence) -> Dependence:
        unproven = fact.unproven or condition.unproven or condition.pooled or condition.degree != 0
        return replace(fact, on_weights=fact.on_weights or condition.on_weights, unproven=unproven)

    def results(self, equation: JaxprEqn, facts: Sequence[Dependence]) -> list[Dependence]:
        found = super().results(equation, facts)
        if equation.primitive.name == "scan" and _holds_examples(equation.params["length"]):
            return [replace(fact, unproven=True) for fact in found]
        return found

    def operation(self, equation: JaxprEqn, facts: Sequence[Dependence]) -> list[Dependence]:
        name = equation.primitive.name
        degree = _degree(name, [fact.degree for fact in facts])
        result = _combined(facts, degree or 0, unproven=degree is None or "callback" in name)
        before = [_example_axes(variable) for variable in equation.invars]
        after = [_example_axes(variable) for variable in equation.outvars]
        if any(after):
            apart = not result.pooled and all(len(axes) == 1 for axes in after) and _keeps_apart(equation, before)
            result = replace(result, pooled=False, curved=False, unproven=result.unproven or not apart)
        elif any(before):
            result = _over_examples(name, result)
        elif result.pooled:
            result = _of_sums(equation, facts, result)
        return [result] * len(equation.outvars)


def _combined(facts: Sequence[Dependence], degree: int, unproven: bool) -> Dependence:
    return Dependence(
        on_weights=any(fact.on_weights for fact in facts),
        pooled=any(fact.pooled for fact in facts),
        degree=degree,
        curved=any(fact.curved for fact in facts),
        unproven=unproven or any(fact.unproven for fact in facts),
    )


def _degree(name: str, degrees: Sequence[int]) -> int | None:
    """None if the result is no power of the batch size."""
    if not any(degrees):
        return 0
    if name in ("mul", "dot_general"):
        return sum(degrees)
    if name == "div":
        return degrees[0] - degrees[1]
    return degrees[0] if name in _LINEAR and len(set(degrees)) == 1 else None


def _over_examples(name: str, result: Dependence) -> Dependence:
    """The result of an operation that leaves no axis of examples."""
    if name in ("reduce_sum", "dot_general"):
        return replace(result, pooled=True, degree=result.degree + 1)
    is_extreme = name in ("reduce_max", "reduce_min")
    return replace(result, pooled=name in REDUCTIONS, curved=is_extreme and result.on_weights, unproven=True)


def _of_sums(equation: JaxprEqn, facts: Sequence[Dependence], result: Dependence) -> Dependence:
    """The result of an operation on sums over the examples."""
    name = equation.primitive.name
    pooled, changing = [fact.pooled for fact in facts], [fact.pooled and fact.on_weights for fact in facts]
    is_product = name in ("mul", "dot_general")
    if name in _LINEAR or (is_product and not all(pooled)) or (name == "div" and not pooled[1]):
        return result
    squares = is_product or name in ("square", "integer_pow", "pow")
    if squares and all(fact.curved for fact in facts if fact.pooled):
        # The square of a norm is a sum again.
        return replace(result, curved=False, unproven=True)
    bends = (name in _CURVED and any(changing)) or (is_product and all(changing))
    bends = bends or (name == "div" and changing[1]) or (name == "select_n" and changing[0])
    return replace(result, curved=result.curved or bends, unproven=True)


def _keeps_apart(equation: JaxprEqn, example_axes: Sequence[Sequence[int]]) -> bool:
    """Whether each example's results depend on that example alone, and not on its place."""
    name, params = equation.primitive.name, equation.params
    if name == "broadcast_in_dim":
        return True
    if not any(example_axes) or any(len(axes) > 1 for axes in example_axes):
        return False
    if name in ELEMENTWISE or name in ("squeeze", "stack", "transpose"):
        return True
    before, after = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    if name == "dot_general":
        summed = params["dimension_numbers"][0]
        return not any(set(axes) & set(own) for axes, own in zip(example_axes, summed, strict=True))
    if not example_axes[0]:
        return name == "gather"
    (axis,), (place,) = example_axes[0], _example_axes(equation.outvars[0])
    if name in _ALONG_ONE_AXIS:
        return axis != params.get(_ALONG_ONE_AXIS[name], -1) % len(before)
    if name in REDUCTIONS:
        return True
    if name.startswith("reduce_window"):
        return params["window_dimensions"][axis] == 1 and params["padding"][axis] == (0, 0)
    if name.startswith("scatter"):
        return axis not in params["dimension_numbers"].scatter_dims_to_operand_dims
    match name:
        case "reshape":
            return params["dimensions"] is None and math.prod(before[:axis]) == math.prod(after[:place])
        case "slice" | "dynamic_slice":
            return before[axis] == after[axis]
        case "dynamic_update_slice":
            return before[axis] == shape_of(equation.invars[1])[axis]
        case "pad":
            return not any(params["padding_config"][axis])
        case "rev":
            return axis not in params["dimensions"]
        case "fft":
            return axis < len(before) - len(params["fft_lengths"])
        case "conv_general_dilated":
            is_batch = axis == params["dimension_numbers"].lhs_spec[0] and params["batch_group_count"] == 1
            return is_batch and not example_axes[1]
        case "gather":
            numbers = params["dimension_numbers"]
            return axis in numbers.operand_batching_dims or params["slice_sizes"][axis] == before[axis]
    return False
