"""The compiled kernels that multiply a vector by one block's part of the Hessian."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array

from ..engine import programs
from ..engine.feed import Block
from ..engine.loops import fold
from ..engine.losses import BatchLoss, Weights
from ..errors import LosslandError, first_line
from ..params import trees
from ..params.trees import Whole
from .vectors import Space, Vector

# How the gradient is differentiated, in the order tried. A `custom_vjp` that calls itself, as `odeint` does, has no
# forward derivative. If its rule holds a while loop, as Diffrax's does, it has no second reverse one either.
Mode = Literal["forward", "reverse", "through the rules"]


class Linearised(NamedTuple):
    """A batch's loss, and the derivative of its loss and gradient as a linear function."""

    value: Array
    derivative: Callable[[list[Array]], tuple[Array, list[Array]]]


@dataclass(frozen=True)
class _Selection:
    """The weights that are differentiated. The kernels below are compared by these fields."""

    slots: tuple[int, ...]
    space: Space
    mode: Mode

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

        return jax.value_and_grad(at)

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

    def image(self, leaves: list[Array], value: Array, share: Array) -> Vector:
        """A loss that is not finite has no Hessian, whatever its derivatives say."""
        factor = jnp.where(jnp.isfinite(value), share, jnp.nan).astype(self.space.dtype)
        return [factor * array for array in self.space.vector(leaves)]


@dataclass(frozen=True)
class FromScratch(_Selection):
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
class Linearise(_Selection):
    def __call__(self, loss: BatchLoss, constants: list[Array], weights: Weights, block: Block) -> Linearised:
        gradient = self.gradient(loss, constants, weights, block.batch(0))
        (value, _), derivative = jax.linearize(gradient, self.selected(weights))
        return Linearised(value, derivative)


@dataclass(frozen=True)
class FromKept(_Selection):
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


def working_mode(loss: BatchLoss, weights: Weights, slots: tuple[int, ...], space: Space) -> Mode:
    """A loss that has no second derivative at all is refused."""
    if loss.identity.transformable and not {"while", "ffi_call", "pallas_call"} & programs.primitives(loss.program):
        return "forward"
    batch = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in programs.inputs(loss.program)[len(weights) :]]
    cause = "a custom_vjp has no forward derivative"
    for mode in get_args(Mode):
        kernel = _Selection(slots, space, mode)
        try:
            product = partial(kernel.product, loss, loss.constants)
            program = jax.make_jaxpr(product)(weights, batch, kernel.selected(weights))
        except Exception as error:
            cause = first_line(error).split(". ")[0]
        else:
            # JAX leaves this in place of a forward derivative that does not exist, and fails only when compiling.
            if "custom_lin" not in programs.primitives(program):
                return mode
    raise LosslandError(
        f"JAX cannot differentiate the loss twice ({cause}); write a while loop as a scan, and give a callback a "
        "custom_jvp"
    )
