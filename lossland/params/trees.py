"""Pytrees as lists of named leaves, whichever library built them."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import LosslandError

PyTree = Any
# An array on a device or on the host, and a number that may be traced.
Tensor = jax.Array | np.ndarray
Scalar = float | jax.Array
Whole = int | jax.Array


@dataclass(frozen=True)
class Leaf:
    """A leaf, the names on the way to it, and the containers on that way, root first.

    An NNX variable may stand in several places. The first has the others' paths as `aliases`, and they are `tied_to`
    its index.
    """

    value: Any
    names: tuple[str, ...]
    owners: tuple[PyTree, ...]
    aliases: tuple[str, ...] = ()
    tied_to: int | None = None

    @property
    def path(self) -> str:
        return "/".join(self.names) or "(root)"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.value, "shape", ()))

    @property
    def is_float(self) -> bool:
        """Real or complex. In an Equinox or Flax module, a Python float is a setting."""
        if isinstance(self.value, float | complex) and not is_array(self.value):
            return not any(derives_from(o, package, "Module") for o in self.owners for package in ("equinox", "flax"))
        return is_array(self.value) and jnp.issubdtype(self.value.dtype, jnp.inexact)

    def matches(self, pattern: str) -> bool:
        """Whether a shell-style pattern names this leaf or a container above it."""
        paths = self.path, *self.aliases
        return any(fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*") for path in paths)


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def derives_from(value: object, package: str, *names: str) -> bool:
    """isinstance, without importing the package."""
    return any(kind.__module__.split(".")[0] == package and kind.__name__ in names for kind in type(value).__mro__)


def leaves(tree: PyTree) -> list[Leaf]:
    """The leaves in JAX's order."""
    found = list(_walk(tree, (), ()))
    firsts: dict[tuple[int, int], int] = {}
    for index, leaf in enumerate(found):
        if leaf.owners and is_variable(leaf.owners[-1]):
            first = firsts.setdefault((id(leaf.owners[-1]), id(leaf.value)), index)
            if first != index:
                found[index] = replace(leaf, tied_to=first)
                found[first] = replace(found[first], aliases=(*found[first].aliases, leaf.path))
    return found


def is_variable(node: PyTree) -> bool:
    return derives_from(node, "flax", "Variable")


def builder(like: PyTree) -> Callable[[Sequence[Any]], PyTree]:
    """A function from a value for each leaf to a tree like this one, in which tied leaves are one again."""
    structure = jax.tree.structure(like)
    nodes, outer = jax.tree.flatten(like, is_leaf=is_variable)
    firsts: dict[int, int] = {}
    sources = [firsts.setdefault(id(node), index) if is_variable(node) else index for index, node in enumerate(nodes)]
    if sources == list(range(len(nodes))):
        return partial(jax.tree.unflatten, structure)

    def build(values: Sequence[Any]) -> PyTree:
        untied = jax.tree.leaves(jax.tree.unflatten(structure, values), is_leaf=is_variable)
        return jax.tree.unflatten(outer, [untied[source] for source in sources])

    return build


def _walk(node: PyTree, names: tuple[str, ...], owners: tuple[PyTree, ...]) -> Iterator[Leaf]:
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    # Flax wraps an array in a box with one field, whose name would hide the parameter's.
    is_box = derives_from(node, "flax", "Variable", "AxisMetadata")
    for keys, child in children:
        if not keys:
            yield Leaf(node, names, owners)
        else:
            name = () if is_box else (jax.tree_util.keystr(keys, simple=True),)
            yield from _walk(child, names + name, owners + (node,))


def select(found: Sequence[Leaf], patterns: str | Sequence[str]) -> list[bool]:
    """Which leaves any pattern names. A pattern that names none is a mistake."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    for pattern in patterns:
        if not any(leaf.matches(pattern) for leaf in found):
            examples = ", ".join(leaf.path for leaf in found[:3])
            raise LosslandError(f"no parameter matches {pattern!r}; paths look like {examples}")
    return [any(leaf.matches(pattern) for pattern in patterns) for leaf in found]


def is_sharded(value: object) -> TypeGuard[jax.Array]:
    """Whether this is an array that lies on several devices."""
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and value.sharding.num_devices > 1


def laid_out_like(value: Tensor, like: Tensor) -> Tensor:
    """`value`, sharded as `like` is, if that is."""
    return jax.device_put(value, like.sharding) if is_sharded(like) else value


@cache
def widened(dtype: np.dtype) -> np.dtype:
    """float32 for a half-precision float, in which a small step would be rounded away."""
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def widen(value: Any) -> Any:
    narrow = is_array(value) and widened(value.dtype) != value.dtype
    return value.astype(np.float32) if narrow else value


def split(tree: PyTree) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], PyTree]]:
    """The leaves that jit can take, widened, and the function that rebuilds a tree around such leaves."""
    found, build = leaves(tree), builder(tree)
    slots = [index for index, leaf in enumerate(found) if is_numeric(leaf)]
    others = [None if is_numeric(leaf) else leaf.value for leaf in found]

    def rebuild(arrays: Sequence[Tensor]) -> PyTree:
        values = list(others)
        for index, array in zip(slots, arrays, strict=True):
            values[index] = array
        return build(values)

    return [_as_array(found[index].value) for index in slots], rebuild


def _as_array(value: Tensor | float) -> Tensor:
    return widen(value if is_array(value) else np.asarray(value))


def is_numeric(leaf: Leaf) -> bool:
    return (is_array(leaf.value) or leaf.is_float) and leaf.tied_to is None


def numeric_leaves(tree: PyTree) -> list[Leaf]:
    """The leaves whose values `split` gives."""
    return list(filter(is_numeric, leaves(tree)))


def aligned(params: PyTree, other: PyTree, what: str) -> list[Any]:
    """For each leaf that `split(params)` gives, the like-named float leaf of `other`; None if not a float."""
    mine, theirs = leaves(params), {leaf.path: leaf for leaf in leaves(other)}
    paths = {leaf.path: leaf for leaf in mine}

    def fits(leaf: Leaf) -> bool:
        own = paths[leaf.path]
        return own.is_float and (np.iscomplexobj(own.value) or not np.iscomplexobj(leaf.value))

    for path, leaf in theirs.items():
        if path not in paths and leaf.is_float:
            raise LosslandError(f"{what} has {path}, which the parameters lack")
        if leaf.is_float and not fits(leaf) and np.any(leaf.value):
            kind = "complex" if np.iscomplexobj(leaf.value) else "a real float"
            raise LosslandError(f"{what} moves {path}, which is not {kind} in the parameters; convert it")
    values: list[Any] = []
    for leaf in filter(is_numeric, mine):
        if not leaf.is_float:
            values.append(None)
        elif leaf.path not in theirs:
            raise LosslandError(f"{what} lacks {leaf.path}")
        elif theirs[leaf.path].shape != leaf.shape:
            raise LosslandError(f"{what} has {leaf.path} of shape {theirs[leaf.path].shape}; expected {leaf.shape}")
        else:
            values.append(_as_array(theirs[leaf.path].value))
            for alias in theirs.keys() & leaf.aliases:
                if not np.array_equal(theirs[alias].value, theirs[leaf.path].value, equal_nan=True):
                    raise LosslandError(f"{what} differs between {leaf.path} and {alias}, which are one parameter")
    return values


def as_reals(array: Any) -> Any:
    """A complex array's real and imaginary parts on a new last axis. A real array as it is."""
    if not jnp.iscomplexobj(array):
        return array
    return (jnp if isinstance(array, jax.Array) else np).stack([array.real, array.imag], axis=-1)


def from_reals(reals: Any, like: Any) -> Any:
    return jax.lax.complex(reals[..., 0], reals[..., 1]) if jnp.iscomplexobj(like) else reals


def digest(tree: PyTree) -> str:
    """A hash of the arrays' shapes, types and values. It reads a memory-mapped array piece by piece."""
    total = hashlib.sha256()
    for value in numbers(tree):
        total.update(f"{value.dtype}{value.shape}".encode())
        rows = np.atleast_1d(value)
        step = max(1, 2**22 * len(rows) // max(rows.nbytes, 1))
        for start in range(0, len(rows), step):
            total.update(rows[start : start + step].tobytes())
    return total.hexdigest()[:32]


def is_key(value: Any) -> bool:
    """Whether a value is a typed JAX random key, which NumPy cannot hold."""
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def from_numbers(arrays: Sequence[Tensor], like: PyTree) -> PyTree:
    """The tree that `numbers` gave these arrays for."""
    shapes, structure = jax.tree.flatten(like)

    def restored(array: Tensor, shape: Any) -> Tensor:
        return jax.random.wrap_key_data(jnp.asarray(array)) if is_key(shape) and not is_key(array) else array

    return jax.tree.unflatten(structure, [restored(*pair) for pair in zip(arrays, shapes, strict=True)])


def numbers(tree: PyTree) -> Iterator[np.ndarray]:
    """Every number in a tree as a NumPy array, with random keys as their bits."""
    for value in jax.tree.leaves(tree):
        if is_key(value):
            value = jax.random.key_data(value)
        if is_array(value) or isinstance(value, int | float):
            yield np.asarray(value)
