"""Nets by name, and their architecture as JSON."""

import math
import re
from dataclasses import fields, replace
from typing import Any

from ..errors import LosslandError
from .block import Block, Shortcut
from .deep import ConvNet, DeepMLP
from .mlp import MLP
from .protocol import Net
from .transformer import Transformer

_KINDS: dict[str, type] = {kind.__name__: kind for kind in (MLP, DeepMLP, ConvNet, Transformer)}
_SHORTCUTS: dict[str | None, Shortcut] = {None: "projection", "_noshort": "none", "_option_a": "identity"}
NAMES = "resnet56, resnet56_noshort, resnet56_option_a, resmlp32, resmlp32_noshort (any depth), mlp-128-64"
# What a description holds in the place of a user's code.
_OWN = "own"


def named(
    name: str, input_shape: tuple[int, ...], outputs: int, width: int | None = None, branch: Any = None
) -> MLP | DeepMLP | ConvNet:
    """The net of this name, for examples of `input_shape`.

    `resnet56` and `resnet56_noshort` are Li et al.'s; `_option_a` has He et al.'s zero-padded shortcuts.
    `resmlp32` and `resmlp32_noshort` are DeepMLPs. `mlp-128-64` lists its hidden sizes. `branch` is your own branch, or
    a `Block` that holds it.

    >>> ll.nets.named("resnet56_noshort", (32, 32, 3), 10).block.shortcut
    'none'
    """
    if match := re.fullmatch(r"res(net|mlp)(\d+)(_noshort|_option_a)?", name):
        depth, block = int(match[2]), replace(Block.around(branch), shortcut=_SHORTCUTS[match[3]])
        if match[1] == "mlp":
            return DeepMLP(math.prod(input_shape), outputs, depth, 48 if width is None else width, block)
        if len(input_shape) != 3:
            raise LosslandError(f"{name} takes images; these examples have shape {input_shape}")
        return ConvNet(input_shape[-1], outputs, depth, 16 if width is None else width, block)
    if not re.fullmatch(r"mlp(-\d+)*", name):
        raise LosslandError(f"no model is called {name!r}; names look like {NAMES}")
    if branch is not None:
        raise LosslandError(f"{name} has no blocks to hold a branch; take a resmlp or a resnet")
    return MLP((math.prod(input_shape), *map(int, name.split("-")[1:]), outputs))


def describe(net: Net) -> dict[str, Any]:
    """Never any code. A subclass of one of our nets is a user's own."""
    if type(net) not in _KINDS.values() or type(getattr(net, "block", Block())) is not Block:
        return {"kind": _OWN}
    description = {"kind": type(net).__name__, **_fields(net)}
    if "block" in description:
        description["block"] = block = _fields(description["block"])
        if block.pop("branch") is not None:
            block["branch"] = _OWN
    return description


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def has_own_code(description: dict[str, Any]) -> bool:
    return description["kind"] == _OWN or "branch" in description.get("block", {})


def from_description(description: dict[str, Any], net: Net | None = None, branch: Any = None) -> Net:
    """`net` or `branch` is what the description could not hold."""
    settings = dict(description)
    kind, block = settings.pop("kind"), dict(settings.get("block", {}))
    if net is not None and branch is not None:
        raise LosslandError("give the net or its branch, and not both")
    if (net is not None and not has_own_code(description)) or (branch is not None and "branch" not in block):
        wanted = "pass that as net= or --net" if kind == _OWN else "omit it"
        raise LosslandError(f"it holds {'your own net' if kind == _OWN else 'no code of yours'}; {wanted}")
    if net is not None:
        return net
    if kind == _OWN:
        raise LosslandError("a checkpoint holds no code, so pass your net again, as net= or --net FILE.py:NAME")
    if "branch" in block:
        if branch is None:
            raise LosslandError(
                "a checkpoint holds no code, so pass your branch again, as branch= or --branch FILE.py:NAME"
            )
        block["branch"] = Block.around(branch).branch
    return _KINDS[kind](**settings | ({"block": Block(**block)} if block else {}))
