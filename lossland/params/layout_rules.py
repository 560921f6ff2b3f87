"""A weight's layout without the loss: what its layer declares, or else the conventions of Flax and Haiku.

A convention may be wrong, which `surface` sees from the loss. It cannot see that a weight was wrongly held still.
"""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from .trees import Leaf, derives_from, is_variable

_BIASES = {"bias", "biases", "offset"}
_GAINS = {"scale", "scales", "gamma", "beta", "gain", "shift"}
_WEIGHTS = {"w", "weight", "weights", "kernel"}
_EMBEDDINGS = {"embedding", "embeddings", "embed", "emb", "wte", "wpe"}
_HEADS = ("query", "key", "value")


class Rule(NamedTuple):
    """The axes summed over in a filter's norm, counted from the end, and the rank of one unstacked layer."""

    fan_in_axes: tuple[int, ...]
    layer_rank: int
    reason: str


class Unsettled(Exception):
    """The tree allows more than one layout."""


_STILL = Rule((), 0, "bias or normalisation")


def _outputs_last(layer_rank: int, reason: str, output_rank: int = 1) -> Rule:
    return Rule(tuple(range(-layer_rank, -output_rank)), layer_rank, reason)


def _outputs_first(layer_rank: int, reason: str) -> Rule:
    return Rule(tuple(range(1 - layer_rank, 0)), layer_rank, reason)


def _transposed(layer_rank: int) -> Rule:
    return Rule((*range(-layer_rank, -2), -1), layer_rank, "transposed convolution, (..., out, in)")


def _words(leaf: Leaf) -> list[str]:
    return re.findall(r"[a-z]+|\d+", _parts(leaf)[-1].lower())


def _layer_name(leaf: Leaf) -> str:
    return ("", *_parts(leaf))[-2].lower()


def _parts(leaf: Leaf) -> list[str]:
    """A flat dict joins the names with dots or slashes."""
    return re.split("[./]", leaf.path)


def declared_rule(leaf: Leaf) -> Rule | None:
    """The layout that the layer's own class fixes."""
    owner = _owner(leaf)
    if hasattr(type(owner), "fan_in_axes"):
        declared = owner.fan_in_axes.get(leaf.names[-1], ())
        return Rule(declared, len(declared) + 1, "declared by its layer") if declared else _STILL
    rule = _nnx(owner) if derives_from(owner, "flax", "Module") else _equinox(owner)
    return _STILL if rule and set(_words(leaf)) & _BIASES else rule


def _owner(leaf: Leaf) -> Any:
    return next((owner for owner in reversed(leaf.owners) if not is_variable(owner)), None)


def rule_for(leaf: Leaf, trained: Sequence[Leaf]) -> Rule:
    """The layout of `leaf`, given all the trained leaves of its tree."""
    if len(leaf.shape) < 2:
        return _STILL
    if rule := declared_rule(leaf):
        return rule
    if _is_named_still(leaf, trained):
        if not _fits_a_weight(leaf, trained):
            raise Unsettled("it is named like a bias or a scale, but its shape fits no weight beside it")
        return _STILL
    words = set(_words(leaf))
    if words & _EMBEDDINGS and not words & _WEIGHTS:
        return _outputs_first(2, "embedding")
    if any(derives_from(container, "equinox", "Module") for container in leaf.owners):
        raise Unsettled(f"it belongs to {type(_owner(leaf)).__name__}, not to a layer of equinox.nn")
    bias = _bias_of(leaf, trained)
    may_be_either = len(leaf.shape) == 2 and not _is_embedding(leaf) and (not bias or leaf.shape[0] == leaf.shape[1])
    if may_be_either and (other := next((one for one in trained if _has_outputs_first(one, trained)), None)):
        raise Unsettled(f"it may have its outputs first, as {other.path} has")
    return _from_bias(leaf, bias) if bias else _without_bias(leaf, trained)


def _siblings(leaf: Leaf, trained: Sequence[Leaf]) -> list[Leaf]:
    layer = _parts(leaf)[:-1]
    start = layer[0] if layer else ""
    near = (other for other in trained if other.names != leaf.names and other.path.startswith(start))
    return [other for other in near if _parts(other)[:-1] == layer]


def _bias_of(leaf: Leaf, trained: Sequence[Leaf]) -> Leaf | None:
    return next((other for other in _siblings(leaf, trained) if _is_bias_of(other, leaf)), None)


def _has_outputs_first(leaf: Leaf, trained: Sequence[Leaf]) -> bool:
    if len(leaf.shape) != 2 or leaf.shape[0] == leaf.shape[1] or declared_rule(leaf):
        return False
    bias = _bias_of(leaf, trained)
    return bias is not None and bias.shape in (leaf.shape[:1], (leaf.shape[0], 1))


def _is_embedding(leaf: Leaf) -> bool:
    return "weight" in _words(leaf) and bool(set(re.findall("[a-z]+", _layer_name(leaf))) & _EMBEDDINGS)


def _is_named_still(leaf: Leaf, trained: Sequence[Leaf]) -> bool:
    words = set(_words(leaf))
    if words & _BIASES or (words & _GAINS and not words & _WEIGHTS):
        return True
    if any(_is_bias_of(leaf, other) for other in _siblings(leaf, trained)):
        return True
    if bias := _bias_of(leaf, trained):
        return bias.shape == leaf.shape and set(leaf.shape[:-1]) != {1}
    return "norm" in _layer_name(leaf) and "weight" in words


def _fits_a_weight(leaf: Leaf, trained: Sequence[Leaf]) -> bool:
    """Whether its axes are some of those of a weight in the nearest container that has any."""
    sizes, parts = [size for size in leaf.shape[:-1] if size > 1] + [leaf.shape[-1]], _parts(leaf)
    for shared in range(len(parts) - 1, -1, -1):
        near = [other for other in trained if len(other.shape) > 1 and _parts(other)[:shared] == parts[:shared]]
        if weights := [other.shape for other in near if not _is_named_still(other, trained)]:
            return any(len(sizes) < len(shape) and tuple(sizes) in combinations(shape, len(sizes)) for shape in weights)
    return False


def _equinox(owner: Any) -> Rule | None:
    if derives_from(owner, "equinox", "Linear", "Embedding", "GRUCell", "LSTMCell"):
        return _outputs_first(2, "Equinox, (out, in)")
    if derives_from(owner, "equinox", "Conv", "ConvTranspose"):
        return _outputs_first(2 + owner.num_spatial_dims, "Equinox, (out, in, ...)")
    is_norm = derives_from(owner, "equinox", "LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm", "PReLU")
    return _STILL if is_norm else None


def _nnx(owner: Any) -> Rule | None:
    if derives_from(owner, "flax", "Linear"):
        return _outputs_last(2, "NNX linear")
    if derives_from(owner, "flax", "LinearGeneral"):
        outputs = len(owner.out_features)
        return _outputs_last(len(owner.in_features) + outputs, "NNX general linear", outputs)
    if derives_from(owner, "flax", "Conv", "ConvTranspose"):
        rank = 2 + (1 if isinstance(owner.kernel_size, int) else len(owner.kernel_size))
        flipped = getattr(owner, "transpose_kernel", False)
        return _transposed(rank) if flipped else _outputs_last(rank, "NNX convolution")
    return _STILL if derives_from(owner, "flax", "LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm") else None


def _is_bias_of(bias: Leaf, weight: Leaf) -> bool:
    """Siblings named like kernel and bias or W1 and b1, or the two halves of a (weight, bias) pair."""
    if (weight.names[-1], bias.names[-1]) == ("0", "1") and len(weight.owners[-1]) == 2:
        is_row = set(bias.shape[:-1]) == {1} and bias.shape[-1:] == weight.shape[-1:]
        return is_row or (len(bias.shape) < len(weight.shape) and set(bias.shape) <= set(weight.shape))
    stem = [word for word in _words(weight) if word not in _WEIGHTS]
    bias_stem = [word for word in _words(bias) if word not in _BIASES | {"b"}]
    return stem == bias_stem and stem != _words(weight) and bias_stem != _words(bias)


def _from_bias(leaf: Leaf, bias: Leaf) -> Rule:
    """A bias has the stack's axes and then the output's, so it shows both."""
    shape, layer, units = leaf.shape, _layer_name(leaf), bias.shape
    if len(units) == len(shape):
        units = tuple(size for size in units[:-1] if size > 1) + units[-1:]
    if not units:
        return _without_bias(leaf, [])
    output_ranks = [
        rank
        for rank in range(1, len(units) + 1)
        if len(units) < len(shape) and units == shape[: len(units) - rank] + shape[-rank:]
    ]
    layer_rank = len(shape) - len(units) + 1
    if layer_rank > 2 and "transpose" in layer and shape[-1] == shape[-2]:
        return _named_transposed(leaf, layer_rank)
    if not output_ranks:
        if layer_rank > 2 and units == shape[: len(units) - 1] + shape[-2:-1] and not _looks_like_torch(shape):
            return _transposed(layer_rank)
        raise Unsettled(f"its bias, of shape {bias.shape}, does not match its last axis")
    if _looks_like_torch(shape) and units == shape[:1]:
        raise Unsettled("it may be in PyTorch's order, (out, in, height, width)")
    if len(output_ranks) > 1 and layer.startswith("densegeneral"):
        raise Unsettled("its first axis may be the input or a stack")
    rank = 2 if layer in _HEADS and 2 in output_ranks else output_ranks[0]
    return _outputs_last(len(shape) - len(units) + rank, "output axes match its bias", rank)


def _named_transposed(leaf: Leaf, layer_rank: int) -> Rule:
    if leaf.names[-1] == "w":
        return _transposed(layer_rank)
    raise Unsettled("a Flax transposed convolution has outputs on axis -1, or on -2 with transpose_kernel")


def _looks_like_torch(shape: tuple[int, ...]) -> bool:
    """Whether the last two axes could be a window, and the first two hardly."""
    return len(shape) == 4 and shape[2] == shape[3] in (1, 3, 5, 7) and not shape[0] == shape[1] <= 7


def _without_bias(leaf: Leaf, trained: Sequence[Leaf]) -> Rule:
    shape, layer = leaf.shape, _layer_name(leaf)
    if len(shape) == 2:
        return _outputs_first(2, "embedding") if _is_embedding(leaf) else _outputs_last(2, "matrix, (in, out)")
    if re.fullmatch(r"dense(_\d+)?|linear(_\d+)?", layer):
        return _outputs_last(2, "stacked dense layers")
    if layer in (*_HEADS, "out") and _is_attention(leaf, trained):
        return _outputs_last(3, "attention", 1 if layer == "out" else 2)
    stack_rank = _stack_rank_nearby(leaf, trained)
    lifted = any(re.match(r"(Checkpoint|Remat)*(Scan|Vmap)", name) for name in leaf.names)
    if "transpose" in layer:
        return _named_transposed(leaf, len(shape) - stack_rank)
    if 0 < stack_rank <= len(shape) - 2 and not layer.startswith("densegeneral"):
        return _outputs_last(len(shape) - stack_rank, "stacked like its neighbours")
    if not lifted and not _looks_like_torch(shape) and not layer.startswith("densegeneral"):
        if len(shape) == 4 and (shape[0] == shape[1] or "conv" in leaf.path.lower()):
            return _outputs_last(4, "convolution, (height, width, in, out)")
        if len(shape) == 3 and "conv" in layer:
            return _outputs_last(3, "convolution, (width, in, out)")
    raise Unsettled("no bias or neighbour shows whether its leading axes are a window or a stack")


def _is_attention(leaf: Leaf, trained: Sequence[Leaf]) -> bool:
    """Whether the query beside it is (..., in, heads, dim) and the output (..., heads, dim, out)."""
    shapes = {
        _layer_name(other): other.shape
        for other in trained
        if other.names[:-2] == leaf.names[:-2] and other.names[-1] == leaf.names[-1]
    }
    query, out = shapes.get("query", ()), shapes.get("out", ())
    return len(query) == len(out) > 2 and query[-2] == out[-3] and query[-1] == out[-2]


def _stack_rank_nearby(leaf: Leaf, trained: Sequence[Leaf]) -> int:
    """How many leading axes the nearest biases and scales share with this leaf, if they all agree."""
    for shared in range(len(leaf.names) - 1, -1, -1):
        stacks = {
            other.shape[:-1]
            for other in trained
            if other.names[:shared] == leaf.names[:shared]
            and set(_words(other)) & (_BIASES | _GAINS)
            and _layer_name(other) not in _HEADS
        }
        if stacks:
            stack = stacks.pop()
            return len(stack) if not stacks and stack == leaf.shape[: len(stack)] and set(stack) != {1} else 0
    return 0
