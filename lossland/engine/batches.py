"""Data as instruments take it: arrays that share a first axis, or a function that gives an iterator."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ..errors import LosslandError
from ..params import trees
from ..params.trees import PyTree
from .casts import check_casts

Data = PyTree | Callable[[], Iterable[PyTree]]
BatchShapes = tuple[jax.ShapeDtypeStruct, ...]


def length(batch: PyTree) -> int:
    """The number of examples, which every array must agree on."""
    lengths = {np.shape(array)[:1] for array in jax.tree.leaves(batch)}
    if len(lengths) != 1 or lengths == {()}:
        shapes = ", ".join(str(np.shape(array)) for array in jax.tree.leaves(batch)[:6])
        raise LosslandError(
            f"the data's arrays must share their first axis; got shapes {shapes or 'none'}. If they are not rows of "
            f"examples, give batch_size={_longest(batch)}, which passes them to the loss whole"
        )
    return lengths.pop()[0]


def _longest(batch: PyTree) -> int:
    return max((len(array) for array in jax.tree.leaves(batch) if np.ndim(array)), default=1)


def take(batch: PyTree, index: slice | np.ndarray) -> PyTree:
    return jax.tree.map(lambda array: trees.widen(array[index]), batch)


def shapes_of(batch: PyTree, examples: int) -> BatchShapes:
    """What a compiled program sees of this many examples."""
    arrays = jax.tree.leaves(batch)
    return tuple(jax.ShapeDtypeStruct((examples, *a.shape[1:]), _computed_as(a.dtype)) for a in arrays)


def _computed_as(dtype: np.dtype) -> Any:
    return jax.dtypes.canonicalize_dtype(trees.widened(dtype), allow_extended_dtype=True)


def joined(wholes: Sequence[PyTree]) -> PyTree | None:
    """An iterator's batches as one, unless their examples differ in shape, as texts padded batch by batch do."""
    if len(set(map(_kind, wholes))) > 1 or not all(isinstance(one, np.ndarray) for one in jax.tree.leaves(wholes[0])):
        return None
    return jax.tree.map(lambda *parts: np.concatenate(parts), *wholes)


def _kind(batch: PyTree) -> tuple[object, ...]:
    return tuple((array.shape[1:], array.dtype) for array in jax.tree.leaves(batch))


class _Fields(dict[str, Any]):
    """What the loss gets for a mapping that is not a pytree. Like a tokenizer's, it has its keys as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


jax.tree_util.register_pytree_with_keys(
    _Fields,
    lambda fields: ([(jax.tree_util.DictKey(name), fields[name]) for name in sorted(fields)], tuple(sorted(fields))),
    lambda names, values: _Fields(zip(names, values, strict=True)),
)


def on_host(data: PyTree, copy: bool | None = None) -> PyTree:
    """The data as a pytree of NumPy arrays, apart from random keys and what is no array at all."""

    def converted(node: Any) -> Any:
        if _is_list_of_numbers(node):
            return _rectangular(node)
        if isinstance(node, Mapping):
            return on_host(_Fields(node), copy)
        if trees.is_key(node) or not hasattr(node, "__array__"):
            return node
        array = np.asarray(node, copy=copy) if isinstance(node, np.ndarray) else np.array(np.asarray(node), copy=copy)
        if array.dtype.kind in "OSUMm":
            raise LosslandError(f"the data must be numbers; got an array of {array.dtype}. Encode it, or leave it out")
        return array

    return jax.tree.map(converted, data, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(node: object) -> bool:
    """As a tokenizer gives by default."""
    return (
        isinstance(node, list) and bool(node) and (type(node[0]) in (bool, int, float) or _is_list_of_numbers(node[0]))
    )


def _rectangular(rows: list[Any]) -> np.ndarray:
    try:
        return np.array(rows)
    except ValueError:
        raise LosslandError("the data holds lists of unequal lengths; pad them, as padding=True does") from None


def as_one_example(batch: PyTree) -> tuple[list[Any], Callable[[Sequence[Any]], PyTree]]:
    """Any data, or none, as arrays with a first axis of length 1, and the function that gives it back from them."""
    arrays, rebuild = trees.split(batch)
    packed = [array[None] for array in arrays] or [np.zeros(1, np.float32)]
    return packed, lambda packed: rebuild([array[0] for array in packed[: len(arrays)]])


class _Survey(NamedTuple):
    examples: int
    nbytes: int
    is_ragged: bool
    digest: str


class Batches:
    """The user's data on the host, and memory-mapped arrays on disk.

    `head` is all of the arrays, or an iterator's first batch. Data that goes to the loss whole, because `batch_size`
    holds it or it is None, counts as `size` 1, and `unpack` restores it. `examples` is how many the user gave.
    """

    def __init__(self, data: Data, batch_size: int | None = None) -> None:
        if isinstance(data, Iterator):
            raise LosslandError("an iterator can be read only once: pass a function that returns a new one")
        if trees.derives_from(data, "torch", "DataLoader"):
            raise LosslandError("pass a DataLoader as a function that returns its iterator: lambda: iter(loader)")
        self._source = data if callable(data) else None
        self._surveyed = self._repeatable_survey() if callable(data) else None
        self.head = self._given = next(self.wholes(), None) if callable(data) else on_host(data)
        self.examples = self._surveyed.examples if self._surveyed else _longest(self.head)
        if not self.examples:
            raise LosslandError("the data holds no examples")
        check_casts([(_describe(leaf), leaf.value) for leaf in trees.leaves(whole)] for whole in self.wholes())
        self.is_ragged = bool(self._surveyed and self._surveyed.is_ragged)
        self.unpack: Callable[[Sequence[Any]], PyTree] | None = None
        if data is None or (batch_size is not None and batch_size >= self.examples):
            self._pack()
        self.is_iterator = self._source is not None
        if self.is_iterator and self._surveyed:
            self.size, self.nbytes = self.examples, self._surveyed.nbytes
        else:
            self.size, self.nbytes = length(self.head), sum(array.nbytes for array in trees.numbers(self.head))

    def _pack(self) -> None:
        whole = self.head if self._source is None else joined(list(self.wholes()))
        if whole is not None or self._source is None:
            self._source, (self.head, self.unpack) = None, as_one_example(whole)

    def _repeatable_survey(self) -> _Survey:
        survey = self._survey()
        if self._survey() != survey:
            raise LosslandError(
                "the loss is not deterministic: two passes over the data gave different examples; turn "
                "off augmentation, keep the last batch, and return a new iterator at each call"
            )
        return survey

    def _survey(self) -> _Survey:
        """The hash ignores the order, since shuffling alone changes no mean."""
        examples = nbytes = total = 0
        kinds = set()
        for batch in self.wholes():
            arrays = list(trees.numbers(take(batch, slice(None))))
            for row in range(length(batch)):
                digest = hashlib.sha256(b"".join(array[row].tobytes() for array in arrays)).digest()
                total += int.from_bytes(digest[:16])
            examples += length(batch)
            nbytes += sum(array.nbytes for array in arrays)
            kinds.add(_kind(batch))
        return _Survey(examples, nbytes, len(kinds) > 1, f"{total % 2**128:032x}")

    @cached_property
    def digest(self) -> str:
        return self._surveyed.digest if self._surveyed else trees.digest(self._given)

    def wholes(self) -> Iterator[PyTree]:
        """Every example exactly once, in the pieces that the user gave."""
        if self._source is None:
            yield self.head
            return
        for given in self._source():
            # A loader may fill the same buffer again while a worker still reads the last batch.
            if length(batch := on_host(given, copy=True)):
                yield batch


def _describe(leaf: trees.Leaf) -> str:
    return f"the data's array {leaf.path}" if leaf.names else "the data"
