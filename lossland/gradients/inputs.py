"""Gradients of any function with respect to its input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..engine import programs
from ..engine.compiling import Traced, compiled_around, is_inside_trace
from ..engine.placement import mesh_of
from ..engine.workers import Precision, lanes_of, matmul_precision
from ..errors import LosslandError, check_counts
from ..params import trees
from ..params.trees import PyTree


def input_gradients(
    f: Callable[[Any], Any], xs: PyTree, *, batch_size: int = 256, precision: Precision = "highest"
) -> Any:
    """df/dx for each example of `xs`, shaped like `xs`. Works under `jit` and `vmap`.

    `f` maps one example to a scalar, so no example's gradient can depend on another. Where `f` is not finite, the
    gradient is NaN. Costs one backward pass per example.

    `xs` is an array or a list of examples, which are taken as floats. It may also be any other pytree of arrays that
    share their first axis. Then whole numbers, such as masks and labels, reach `f` as they are, and their gradient is
    None. Tokens have no gradient: give their embeddings.

    >>> ll.input_gradients(lambda x: x["z"] ** 2 * x["count"], {"z": np.array([1.0, 2]), "count": np.array([1, 3])})
    {'count': None, 'z': Array([ 2., 12.], dtype=float32)}
    """
    check_counts(1, batch_size=batch_size)
    inputs, structure = _flattened(xs)

    def scalar(example: list[Array]) -> Array:
        value = f(jax.tree.unflatten(structure, example))
        if jnp.size(value) != 1:
            raise LosslandError(f"f must map one example to a scalar; got shape {jnp.shape(value)}")
        return jnp.reshape(value, ())

    with matmul_precision(precision):
        parts = _in_batches(scalar, inputs, batch_size)
    return jax.tree.unflatten(structure, jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *parts))


def _flattened(xs: PyTree) -> tuple[list[Array], Any]:
    is_examples = isinstance(xs, list | range) or (type(xs) is tuple and not any(map(_is_batch, jax.tree.leaves(xs))))
    leaves, structure = jax.tree.flatten(jnp.asarray(xs) if is_examples else xs)
    arrays = list(map(jnp.asarray, leaves))
    if jax.tree_util.treedef_is_leaf(structure):
        arrays = [array if _is_float(array) else array.astype(float) for array in arrays]
    if len({array.shape[:1] for array in arrays}) != 1 or arrays[0].shape[:1] in ((), (0,)):
        shapes = ", ".join(str(array.shape) for array in arrays[:6])
        raise LosslandError(f"xs must hold one or more examples on the first axis of each array; got shape {shapes}")
    if not any(map(_is_float, arrays)):
        raise LosslandError("xs holds no floats; convert pixels to floats, and give the embeddings of tokens")
    return arrays, structure


def _is_batch(leaf: Any) -> bool:
    return trees.is_array(leaf) and leaf.ndim > 0


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _in_batches(scalar: Callable[[list[Array]], Array], inputs: list[Array], size: int) -> list[list[Array | None]]:
    one = Traced(scalar, [jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in inputs])
    is_traced = is_inside_trace([inputs, one.constants])
    if not is_traced and (mesh := mesh_of(inputs, programs.meshes(one.program))) is not None:
        # On an Explicit mesh, a gradient can be laid out only like an input that lies there.
        inputs = jax.device_put(inputs, lanes_of(None, mesh)[0])
        one = Traced(scalar, [array[0] for array in inputs])
    batches = [[array[start : start + size] for array in inputs] for start in range(0, len(inputs[0]), size)]
    if is_traced:
        return [_gradients(one, one.constants, batch) for batch in batches]
    compiled = {
        count: compiled_around(one, _gradients, partial(_gradients, one), (one.constants, batch))
        for count, batch in {len(batch[0]): batch for batch in batches}.items()
    }
    return [compiled[len(batch[0])](one.constants, batch) for batch in batches]


def _gradients(f: Traced, constants: list[Array], batch: list[Array]) -> list[Array | None]:
    def of_example(example: list[Array]) -> list[Array | None]:
        value, gradients = jax.value_and_grad(partial(f, constants), allow_int=True)(example)
        pairs = zip(example, gradients, strict=True)
        return [jnp.where(jnp.isfinite(value), slope, jnp.nan) if _is_float(x) else None for x, slope in pairs]

    return jax.vmap(of_example)(batch)
