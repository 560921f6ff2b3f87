"""Which leaves are trained. No program shows that, so it comes from the marks that libraries leave in a tree."""

import re
from collections.abc import Mapping

import jax

from .trees import Leaf, PyTree, derives_from, is_variable

# The end of a path, whose parts a flat dict may join with dots. Haiku keeps moving averages, and a spectral norm.
_STATISTIC = re.compile(
    r"(^|[./])((running|moving)_(mean|var|variance)"
    r"|(\w+_ema|ema_\w+|exponential_moving_average(_\d+)?)[./](average|hidden)"
    r"|spectral_norm(_\d+)?[./](u0|sigma)"
    r"|batch_stats[./].*)$"
)
_HAIKU_STATES = ({"average", "counter", "hidden"}, {"u0", "sigma"})
_VARIANCE = re.compile(r"(^|[./_])var(iance)?(_ema[./]\w+)?$")


def is_trained(leaf: Leaf) -> bool:
    """Whether this is a float that is not marked as state, such as a running mean. Tied leaves count once."""
    return leaf.is_float and leaf.tied_to is None and not _is_state(leaf)


def is_variance(leaf: Leaf) -> bool:
    """Whether a leaf that is not trained is named as a variance."""
    return bool(_VARIANCE.search(leaf.path))


def _is_state(leaf: Leaf) -> bool:
    if any(derives_from(owner, "flax", "Param") for owner in leaf.owners):
        return False
    if _STATISTIC.search(leaf.path) or any(map(_holds_only_state, leaf.owners)):
        return True
    return any(_is_beside_params(owner, name) for owner, name in zip(leaf.owners, leaf.names, strict=False))


def _holds_only_state(owner: PyTree) -> bool:
    """Apart from the NNX `Param`s in it."""
    if derives_from(owner, "flax", "State"):
        return any(map(is_variable, jax.tree.leaves(owner, is_leaf=is_variable)))
    return (
        derives_from(owner, "flax", "Variable", "Module", "Pytree")
        or derives_from(owner, "equinox", "State", "StateIndex")
        or derives_from(owner, "lossland", "Statistics")
        or (isinstance(owner, Mapping) and owner.keys() in _HAIKU_STATES)
    )


def _is_beside_params(owner: PyTree, name: str) -> bool:
    """Whether `name` is another of Linen's collections, or another field of its train state."""
    if name == "params":
        return False
    if isinstance(owner, Mapping) and "params" in owner and name in owner:
        return isinstance(owner["params"], Mapping) and isinstance(owner[name], Mapping)
    return derives_from(owner, "flax", "TrainState")
