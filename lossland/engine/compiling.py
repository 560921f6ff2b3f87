"""Compiling once. Users' functions are traced at every call, and compiled only if the trace is new."""

import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from ..params import trees
from ..params.trees import PyTree, Tensor
from . import programs
from .callbacks import in_pieces, needs_pieces
from .identity import Identity, identify
from .placement import place

# For the compiler, as pairs of a name and a value.
Options = tuple[tuple[str, str], ...]
MAX_PROGRAMS = 64
_programs: OrderedDict[Hashable, jax.stages.Compiled] = OrderedDict()
# Re-entrant, since a collection that evicts a program may start at any line.
_lock = threading.RLock()


class Traced:
    """A function traced at the shapes of some arguments.

    The arrays that it closes over become `constants`, which each call passes in. So compiled code holds none
    of them, and serves other values too.
    """

    def __init__(self, function: Callable[..., PyTree], *arguments: PyTree) -> None:
        # A new object, or JAX would answer from its cache and miss a changed global.
        self.program, self.outputs = jax.make_jaxpr(partial(function), return_shape=True)(*arguments)
        self.constants, self._function = list(self.program.consts), function

    @cached_property
    def identity(self) -> Identity:
        return identify(self.program)

    def flat(self, constants: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.program.jaxpr, constants, *leaves)

    @cached_property
    def digest(self) -> str:
        """A hash of the program's text and its constants. Unlike `identity`, it can be kept in a file."""
        text = re.sub(r" at 0x[0-9a-f]+", "", self.program.pretty_print(use_color=False))
        return trees.digest([np.frombuffer(text.encode(), np.uint8), programs.constants(self.program)])

    def __call__(self, constants: Sequence[Tensor], *arguments: PyTree) -> PyTree:
        """The function, inside another trace."""
        if not self.identity.transformable:
            # A user's derivative rule may close over values of the trace that made it, so it is made again.
            return self._function(*arguments)
        return jax.tree.unflatten(jax.tree.structure(self.outputs), self.flat(constants, jax.tree.leaves(arguments)))


def is_inside_trace(arrays: PyTree) -> bool:
    """Whether the caller runs under `jit` or `vmap`. Under `jit`, even a new array is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in [*jax.tree.leaves(arrays), jnp.arange(1) + 1])


def compiled(
    traced: Traced, arguments: Sequence[PyTree], where: Sharding | None = None, options: Options = ()
) -> Callable[..., PyTree]:
    """The traced function as compiled code, for arguments of the shapes and on the devices of these."""
    constants = traced.constants if where is None else place(traced.constants, where)
    structure = jax.tree.structure(traced.outputs)
    if needs_pieces(traced.program):
        pieces = in_pieces(traced.program)
        return lambda *arguments: jax.tree.unflatten(structure, pieces(jax.tree.leaves(arguments)))
    run = _cached("as traced", traced.identity, traced.flat, (constants, jax.tree.leaves(arguments)), options)
    return lambda *arguments: jax.tree.unflatten(structure, run(constants, jax.tree.leaves(arguments)))


def compiled_around(
    traced: Traced,
    name: Hashable,
    function: Callable[..., PyTree],
    arguments: Sequence[PyTree],
    where: Sharding | None = None,
) -> Callable[..., PyTree]:
    """Compiled code for one of lossland's own functions, which loops over `traced` or differentiates it.

    `name` must stand for all else that `function` reads. Then a known program needs no second trace.
    """
    if traced.identity.transformable:
        return _cached(name, traced.identity, function, arguments)
    return compiled(Traced(function, *arguments), arguments, where)


def _cached(
    name: Hashable,
    identity: Identity,
    function: Callable[..., PyTree],
    arguments: Sequence[PyTree],
    options: Options = (),
) -> Callable[..., PyTree]:
    key = name, identity.key, signature(arguments), options
    with _lock:
        if (known := _programs.get(key)) is not None:
            _programs.move_to_end(key)
            return known
    program = jax.jit(partial(function)).lower(*arguments).compile(dict(options))
    if identity.key is not None:
        with _lock:
            _programs[key] = program
            if len(_programs) > MAX_PROGRAMS:
                _programs.popitem(last=False)
        for owner in identity.owners:
            weakref.finalize(owner, _evict, weakref.ref(program))
    return program


def forget_all() -> None:
    with _lock:
        _programs.clear()


def _evict(program: weakref.ref[jax.stages.Compiled]) -> None:
    with _lock:
        for key in [key for key, known in _programs.items() if known is program()]:
            del _programs[key]


def signature(arguments: Sequence[PyTree]) -> Hashable:
    leaves, structure = jax.tree.flatten(arguments)
    return structure, tuple((jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves)
