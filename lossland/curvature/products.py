"""The compiled kernels that multiply a vector by one block's part of the Hessian."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Sharding

from ..engine import programs
from ..engine.feed import Block
from ..engine.loops import fold
from ..engine.losses import BatchLoss, Model, Weights
from ..engine.outputs import depends_on_mark, with_linear_outputs
from ..errors import LosslandError, check_choice, first_line
from ..params import trees
from ..params.trees import Whole
from .vectors import Space, Vector

# How the gradient is differentiated, in the order tried. A `custom_vjp` that calls itself, as `odeint` does, has no
# forward derivative. If its rule holds a while loop, as Diffrax's does, it has no second reverse one either.
Mode = Literal["forward", "reverse", "through the rules"]
Matrix = Literal["hessian", "gauss_newton"]
Select = str | Sequence[str] | None


class Linearised(NamedTuple):
    """A batch's loss, and the derivative of its loss and gradient as a linear function."""

    value: Array
    derivative: Callable[[list[Array]], tuple[Array, list[Array]]]


@dataclass(frozen=True)
class Selection:
    """The weights that are differentiated. The kernels below are compared by these fields."""

    slots: tuple[int, ...]
    space: Space
    mode: Mode
    matrix: Matrix

    def selected(self, weights: Weights) -> list[Array]:
        """A complex weight counts with its real and imaginary parts."""
        return [trees.as_reals(weights[slot]) for slot in self.slots]

    def gradient(self, loss: BatchLoss, constants: list[Array], weights: Weights, batch: list[Array]) -> Callable:
        """The batch's loss and gradient as a function of a vector's leaves."""

        def at(selected: list[Array]) -> Array:
            changed = {
                slot: trees.from_reals(one, weights[slot]) for slot, one in zip(self.slots, selected, strict=True)
            }
            return loss.means(constants, [changed.get(slot, array) for slot, array in enumerate(weights)], batch)[0]

        return jax.value_and_grad(at if self.matrix == "hessian" else with_linear_outputs(at))

    def tangents(self, vector: Vector, weights: Weights) -> list[Array]:
        leaves = self.space.leaves(vector)
        return [leaf.astype(like.dtype) for leaf, like in zip(leaves, self.selected(weights), strict=True)]

    def product(
        self, loss: BatchLoss, constants: list[Array], weights: Weights, batch: list[Array], tangents: list[Array]
    ) -> tuple[Array, list[Array]]:
        """The batch's loss, and its Hessian times the tangents."""
        gradient, selected = self.gradient(loss, constants, weights, batch), self.selected(weights)
        if self.mode == "through the rules":
            return _through_the_rules(gradient, selected, tangents)
        if self.mode == "reverse":
            _, pull_back, value = jax.vjp(lambda at: gradient(at)[::-1], selected, has_aux=True)
            return value, pull_back(tangents)[0]
        (value, _), (_, image) = jax.jvp(gradient, (selected,), (tangents,))
        return value, image

    def linearised(
        self, loss: BatchLoss, constants: list[Array], weights: Weights, batch: list[Array]
    ) -> Callable[[Vector], Vector]:
        """Many products on one batch, which share the work that does not depend on the vector."""
        if self.mode == "forward":
            (value, _), derivative = jax.linearize(
                self.gradient(loss, constants, weights, batch), self.selected(weights)
            )
            return lambda vector: self.image(derivative(self.tangents(vector, weights))[1], value, jnp.ones(()))

        def multiply(vector: Vector) -> Vector:
            value, image = self.product(loss, constants, weights, batch, self.tangents(vector, weights))
            return self.image(image, value, jnp.ones(()))

        return multiply

    def image(self, leaves: list[Array], value: Array, share: Array) -> Vector:
        """A loss that is not finite has no Hessian, whatever its derivatives say."""
        factor = jnp.where(jnp.isfinite(value), share, jnp.nan).astype(self.space.dtype)
        return [factor * array for array in self.space.vector(leaves)]


@dataclass(frozen=True)
class FromScratch(Selection):
    def __call__(
        self, loss: BatchLoss, constants: list[Array], inputs: tuple[Weights, Vector, Array], block: Block
    ) -> Vector:
        weights, vector, share = inputs

        def of_batch(index: Whole) -> Vector:
            value, image = self.product(loss, constants, weights, block.batch(index), self.tangents(vector, weights))
            return self.image(image, value, share)

        zeros = [jnp.zeros_like(array) for array in vector]
        return fold(lambda i, total: jax.tree.map(jnp.add, total, of_batch(i)), zeros, block.filled, block.capacity)


@dataclass(frozen=True)
class Linearise(Selection):
    def __call__(self, loss: BatchLoss, constants: list[Array], weights: Weights, block: Block) -> Linearised:
        gradient = self.gradient(loss, constants, weights, block.batch(0))
        (value, _), derivative = jax.linearize(gradient, self.selected(weights))
        return Linearised(value, derivative)


@dataclass(frozen=True)
class FromKept(Selection):
    def __call__(
        self, _: BatchLoss, __: list[Array], inputs: tuple[Weights, Vector, Array, Linearised], ___: Block
    ) -> Vector:
        weights, vector, share, kept = inputs
        return self.image(kept.derivative(self.tangents(vector, weights))[1], kept.value, share)


def _through_the_rules(gradient: Callable, at: list[Array], tangents: list[Array]) -> tuple[Array, list[Array]]:
    """The forward derivative of the gradient's own code, in which `custom_vjp` functions count as what they compute.

    That is wrong if such a function's code has another slope than its rule, as a bisection has. Then the loss is NaN.
    """
    program = programs.without_reverse_rules(jax.make_jaxpr(gradient)(at))
    run = partial(jax.core.eval_jaxpr, program.jaxpr, program.consts)
    (value, *slopes), (slope, *image) = jax.jvp(run, at, tangents)
    terms = jnp.concatenate([(one * tangent).ravel() for one, tangent in zip(slopes, tangents, strict=True)])
    size = jnp.sqrt(sum(jnp.sum(tangent**2) for tangent in tangents) / terms.size)
    # Room for a solver's own error, also where the gradient is zero.
    allowed = 1e-2 * jnp.linalg.norm(terms) + 1e-3 * size * jnp.abs(value)
    return jnp.where(jnp.abs(terms.sum() - slope) <= allowed, value, jnp.nan), image


def selection_of(
    model: Model, loss: BatchLoss, weights: Weights, select: Select, matrix: Matrix, home: Sharding | None = None
) -> Selection:
    """The trained leaves that `select` names, and a way to differentiate the loss twice."""
    check_choice("matrix", matrix, get_args(Matrix))
    leaves = trees.numeric_leaves(model.params)
    chosen = [True] * len(leaves) if select is None else trees.select(leaves, select)
    slots = tuple(slot for slot in range(len(leaves)) if chosen[slot] and model.trained[slot])
    if not any(math.prod(leaves[slot].shape) for slot in slots):
        raise LosslandError("no trained floating-point parameter is selected")
    if matrix == "gauss_newton" and not depends_on_mark(loss.program, sorted(loss.outputs).index("loss")):
        raise LosslandError(
            "the Gauss-Newton matrix depends on where the model ends; in the loss, write logits = "
            "ll.mark_outputs(logits)"
        )
    forward = Selection(slots, Space.of([trees.as_reals(weights[slot]) for slot in slots], home), "forward", matrix)
    return _working(forward, loss, weights)


def _working(selection: Selection, loss: BatchLoss, weights: Weights) -> Selection:
    """A loss that has no second derivative at all is refused."""
    if loss.identity.transformable and not {"while", "ffi_call", "pallas_call"} & programs.primitives(loss.program):
        return selection
    batch = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in programs.inputs(loss.program)[len(weights) :]]
    cause = "a custom_vjp has no forward derivative"
    # The last mode checks the gradient, which the Gauss-Newton matrix changes.
    for mode in get_args(Mode)[: None if selection.matrix == "hessian" else -1]:
        kernel = replace(selection, mode=mode)
        try:
            product = partial(kernel.product, loss, loss.constants)
            program = jax.make_jaxpr(product)(weights, batch, kernel.selected(weights))
        except Exception as error:
            cause = first_line(error).split(". ")[0]
        else:
            # JAX leaves this in place of a forward derivative that does not exist, and fails only when compiling.
            if "custom_lin" not in programs.primitives(program):
                return kernel
    raise LosslandError(
        f"JAX cannot differentiate the loss twice ({cause}); write a while loop as a scan, and give a callback a "
        "custom_jvp"
    )
