"""Flax's two kinds of module as nets. Flax is imported only when one is given."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..errors import LosslandError
from ..params import trees
from ..params.trees import PyTree, Tensor, derives_from, is_key
from .keywords import named_by

# `call(module, x, training)`
Call = Callable[[Any, Any, bool], Any]
_TRUE_IN_TRAINING = ("train", "training", "is_train", "is_training")
_FALSE_IN_TRAINING = ("deterministic", "use_running_average", "inference")


def mode_flags(training: bool) -> dict[str, bool]:
    """Under each name that Flax's users give to the mode."""
    return dict.fromkeys(_TRUE_IN_TRAINING, training) | dict.fromkeys(_FALSE_IN_TRAINING, not training)


def call_with_flags(module: Any, x: Any, training: bool, **offered: Any) -> Any:
    return module(x, **named_by(module.__call__, mode_flags(training) | offered))


def _mode_is_lost(call: Call, sign: str) -> None:
    """With a `call` of their own, users say what each mode is."""
    if getattr(call, "func", call) is call_with_flags:
        raise LosslandError(
            f"the module does not seem to get its mode: {sign}. Give its __call__ an argument `train`, or give the "
            "adapter a call(module, x, training), also if this is meant"
        )


def _are_same(before: PyTree, after: PyTree) -> bool:
    return all(old is new for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True))


def is_linen(module: object) -> bool:
    return derives_from(module, "flax", "Module") and hasattr(module, "lazy_init")


@dataclass(frozen=True, eq=False)
class Linen:
    """A Flax Linen module as a net, for batches that are shaped like `example`.

    The parameters are the collection "params", and the state holds all others, such as "batch_stats". The mode goes to
    any argument or field of the module that is called train, training, is_train, is_training, deterministic,
    use_running_average or inference. For a module that is called otherwise, give `call(module, x, training)`.

    >>> import flax.linen as nn
    >>> net = ll.nets.Linen(nn.Dense(10), np.zeros((1, 64)))
    >>> net.init(key)[0]["kernel"].shape
    (64, 10)
    """

    module: Any
    example: Tensor | jax.ShapeDtypeStruct = field(repr=False)
    call: Call = call_with_flags

    def __post_init__(self) -> None:
        if not is_linen(self.module):
            raise LosslandError(f"Linen takes an instance of flax.linen.Module; got {self.module!r}")

    def init(self, key: Array) -> tuple[PyTree, PyTree]:
        x = jnp.zeros((1, *self.example.shape[1:]), jax.dtypes.canonicalize_dtype(self.example.dtype))
        variables = dict(self._in_mode(False).init(_streams(key), x, False, method=self.call))
        return variables.pop("params"), variables or None

    def apply(self, params: PyTree, x: Tensor, state: PyTree = None) -> Any:
        from flax.errors import FlaxError

        try:
            return self._in_mode(False).apply({"params": params, **(state or {})}, x, False, method=self.call)
        except FlaxError as error:
            if type(error).__name__ not in ("InvalidRngError", "ModifyScopeVariableError"):
                raise
            raise LosslandError(
                "in evaluation mode the module draws random numbers or changes its state; give it an argument `train` "
                "that turns off dropout and batch statistics, or give Linen a call(module, x, training)"
            ) from error

    def apply_in_training(self, params: PyTree, x: Tensor, state: PyTree, key: Array) -> tuple[Any, PyTree]:
        import flax.linen as nn

        def watch_dropout(method: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
            found = method(*arguments, **options)
            if isinstance(context.module, nn.Dropout) and context.module.rate and any(found is x for x in arguments):
                _mode_is_lost(self.call, "in training, its dropout is off")
            return found

        variables, mutable = {"params": params, **(state or {})}, list(state or ())
        with nn.intercept_methods(watch_dropout):
            outputs, new = self._in_mode(True).apply(
                variables, x, True, method=self.call, rngs=_streams(key), mutable=mutable
            )
        if "batch_stats" in mutable and _are_same(state["batch_stats"], new["batch_stats"]):
            _mode_is_lost(self.call, "in training, it leaves its batch statistics as they are")
        return outputs, dict(new) or None

    def _in_mode(self, training: bool) -> Any:
        own = {one.name for one in dataclasses.fields(self.module)}
        return self.module.clone(**{name: flag for name, flag in mode_flags(training).items() if name in own})


def _streams(key: Array) -> dict[str, Array]:
    """Linen takes a stream of any other name from "params"."""
    return {"params": key, "dropout": jax.random.fold_in(key, 1)}


@dataclass(frozen=True, eq=False)
class NNX:
    """A Flax NNX module as a net. `module` is a function from `nnx.Rngs` to a new module.

    It may also be a module itself, which is never changed: then every key starts from its weights. The parameters are
    its `Param`s and the state is its other variables, each as nested dicts. The mode is set with `train()` and
    `eval()`, and goes to the same arguments and attributes as in `Linen`.

    >>> def build(rngs):
    ...     from flax import nnx
    ...
    ...     return nnx.Sequential(nnx.Linear(64, 16, rngs=rngs), nnx.relu, nnx.Linear(16, 10, rngs=rngs))
    >>> objective = ll.Objective(ll.nets.NNX(build))
    """

    module: Any
    call: Call = call_with_flags

    def init(self, key: Array) -> tuple[PyTree, PyTree]:
        from flax import nnx

        _, params, _, others = _split(self._built(key))
        return nnx.to_pure_dict(params), nnx.to_pure_dict(others) or None

    def apply(self, params: PyTree, x: Tensor, state: PyTree = None) -> Any:
        module = self._holding(params, state, jax.random.key(0), training=False)
        streams = jax.tree.leaves(_split(module)[2])
        outputs = self.call(module, x, False)
        if not _are_same(streams, _split(module)[2]):
            _mode_is_lost(self.call, "in evaluation, it draws random numbers")
        return outputs

    def apply_in_training(self, params: PyTree, x: Tensor, state: PyTree, key: Array) -> tuple[Any, PyTree]:
        from flax import nnx

        module = self._holding(params, state, key, training=True)
        outputs = self.call(module, x, True)
        return outputs, nnx.to_pure_dict(_split(module)[3]) or None

    def _built(self, key: Array) -> Any:
        from flax import nnx

        return nnx.clone(self.module) if isinstance(self.module, nnx.Module) else self.module(nnx.Rngs(key))

    def _holding(self, params: PyTree, state: PyTree, key: Array, training: bool) -> Any:
        """A new module with these variables, whose random streams start from `key`."""
        from flax import nnx

        graph, own, streams, others = _split(nnx.eval_shape(lambda: self._built(jax.random.key(0))))
        if others and state is None:
            raise LosslandError("this module has state: pass the one that init or train gave")
        module = nnx.merge(graph, _filled(own, params), _restarted(streams, key), _filled(others, state), copy=True)
        module.train() if training else module.eval()
        for _, part in nnx.iter_modules(module):
            for name, flag in mode_flags(training).items():
                if isinstance(vars(part).get(name), bool):
                    setattr(part, name, flag)
        return module


def _split(module: Any) -> tuple[Any, ...]:
    """What a module sows in one call is no part of its state."""
    from flax import nnx

    return tuple(nnx.split(module, nnx.Param, nnx.RngState, nnx.Not(nnx.Intermediate), ...)[:4])


def _filled(variables: Any, values: Mapping[Any, Any] | None) -> Any:
    """By path and not by position, since a restored checkpoint has its list indices as text, in another order."""
    given, wanted = ({leaf.path: leaf.value for leaf in trees.leaves(tree)} for tree in (values, variables))
    if different := sorted(given.keys() ^ wanted.keys()):
        raise LosslandError(f"the module {'has no' if different[0] in given else 'is not given its'} {different[0]}")
    return jax.tree.unflatten(jax.tree.structure(variables), [given[path] for path in wanted])


def _restarted(streams: Any, key: Array) -> Any:
    def restarted(index: int, like: jax.ShapeDtypeStruct) -> Array:
        if not is_key(like):
            return jnp.zeros(like.shape, like.dtype)
        return jax.random.split(jax.random.fold_in(key, index), like.shape)

    shapes, structure = jax.tree.flatten(streams)
    return jax.tree.unflatten(structure, [restarted(index, like) for index, like in enumerate(shapes)])
