"""A user's own branch for a `Block`: two pure functions, or a Flax module."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array

from ..errors import LosslandError
from ..params.trees import PyTree, derives_from
from .flax_modules import NNX, Linen, call_with_flags, is_linen
from .keywords import named_by, names_taken
from .layers import Mode
from .protocol import settled

# Any size serves to draw a convolution's weights.
_IMAGE_SIDE = 8


class Gated(NamedTuple):
    """What a highway branch returns. Its block gives `gate * values + (1 - gate) * shortcut`.

    Without a shortcut there is nothing to gate, and the plain net takes `values` alone.

    >>> def apply(w, z):
    ...     return ll.nets.Gated(jax.nn.relu(z @ w["values"]), jax.nn.sigmoid(z @ w["gate"] - 2))
    """

    values: Array
    gate: Array


class Site(NamedTuple):
    """Where a branch stands. `window` is 3 in a conv net, and 0 in an MLP."""

    width: int
    fan_in: int
    window: int
    stride: int


class Pass(NamedTuple):
    """How a branch is run. `sums` collects what goes into the activation."""

    mode: Mode
    key: Array | None
    activation: Callable[[Array], Array]
    sums: list[Array]

    def activate(self, z: Array) -> Array:
        self.sums.append(z)
        return self.activation(z)


@dataclass(frozen=True)
class Branch:
    """A branch as two pure functions: `init(key, width)` gives its parameters, and `apply(params, z)` its output.

    Each function is also given those of these arguments that it names.

    - `state`, in `apply`: then `init` gives (params, state), and `apply` gives (output, new state).
    - `mode`, in `apply`: "eval", "train" or "frozen", as `normalise` takes it.
    - `key`, in `apply`: for dropout. It is None outside training.
    - `activate`, in `apply`: the block's activation. `activity` counts the units that go through it.
    - `window`, in both: 3 in a conv net and 0 in an MLP, as `init_layer` takes it.
    - `fan_in` and `stride`, in both: a branch that names `stride` makes a conv net's change of size itself, from
      `fan_in` channels to `width`. Any other branch is given the signal after that change.

    >>> branch = ll.nets.Branch(lambda key, width: jax.random.normal(key, (width, width)) / width, lambda w, z: z @ w)
    >>> ll.nets.DeepMLP(64, 10, 8, 16, ll.nets.Block(branch=branch)).init(key)[0]["blocks"]["branch"].shape
    (3, 16, 16)
    """

    init: Callable[..., PyTree]
    apply: Callable[..., Any]

    @property
    def resizes(self) -> bool:
        return "stride" in names_taken(self.init) | names_taken(self.apply)

    def start(self, key: Array, site: Site, _: Callable[[Array], Array]) -> tuple[PyTree, PyTree]:
        found = self.init(key, site.width, **named_by(self.init, _sizes(site)))
        if "state" not in names_taken(self.apply):
            return found, None
        if not isinstance(found, tuple) or len(found) != 2:
            raise LosslandError("the branch's apply takes state, so its init must give (params, state)")
        return found

    def run(self, params: PyTree, state: PyTree, z: Array, site: Site, how: Pass) -> tuple[Array | Gated, PyTree]:
        offered = {"state": state, "mode": how.mode, "key": how.key, "activate": how.activate}
        given = named_by(self.apply, offered | _sizes(site))
        found = self.apply(params, z, **given)
        if "state" not in given:
            return found, None
        if type(found) is not tuple or len(found) != 2:
            raise LosslandError("the branch's apply takes state, so it must give (output, state)")
        return found


def _sizes(site: Site) -> dict[str, int]:
    return {"fan_in": site.fan_in, "window": site.window, "stride": site.stride}


@dataclass(frozen=True)
class FlaxBranch:
    """A Linen module, or a class or function that makes a Linen or NNX module from the sizes that it names."""

    source: Any

    @property
    def resizes(self) -> bool:
        return not is_linen(self.source) and "stride" in names_taken(self._maker)

    @property
    def _maker(self) -> Callable[..., Any]:
        """NNX's metaclass hides the signature of a class."""
        source: Any = self.source
        return source.__init__ if inspect.isclass(self.source) else source

    def start(self, key: Array, site: Site, activation: Callable[[Array], Array]) -> tuple[PyTree, PyTree]:
        return self._net(site, activation).init(key)

    def run(self, params: PyTree, state: PyTree, z: Array, site: Site, how: Pass) -> tuple[Array | Gated, PyTree]:
        key = jax.random.key(0) if how.key is None else how.key
        if how.mode == "train":
            return self._net(site, how.activate).apply_in_training(params, z, state, key)
        if how.mode == "frozen" and state is not None:
            unseen = self._net(site, how.activation)
            state = jax.lax.stop_gradient(settled(lambda old: unseen.apply_in_training(params, z, old, key)[1], state))
        return self._net(site, how.activate).apply(params, z, state), state

    def _net(self, site: Site, activate: Callable[[Array], Array]) -> Linen | NNX:
        call = partial(call_with_flags, activate=activate)
        example = jax.ShapeDtypeStruct((1, *[_IMAGE_SIDE] * (2 if site.window else 0), site.fan_in), float)
        if is_linen(self.source):
            return Linen(self.source, example, call)
        sizes = named_by(self._maker, site._asdict() | {"features": site.width})
        if "rngs" in names_taken(self._maker):
            return NNX(lambda rngs: self.source(**sizes, rngs=rngs), call)
        return Linen(self.source(**sizes), example, call)


def as_branch(given: Any) -> Branch | FlaxBranch:
    if isinstance(given, Branch | FlaxBranch):
        return given
    if isinstance(given, tuple) and len(given) == 2 and all(map(callable, given)):
        return Branch(*given)
    if derives_from(given, "flax", "Module") and not is_linen(given):
        raise LosslandError("each block needs weights of its own, so give the NNX module's class and not an instance")
    if not callable(given):
        raise LosslandError(f"a branch is a pair (init, apply) or a Flax module; got {type(given).__name__}")
    return FlaxBranch(given)
