"""Nets by name, and their architecture as JSON."""

import math
import re
from dataclasses import asdict
from typing import Any

from ..errors import LosslandError
from .block import Block, Shortcut
from .deep import ConvNet, DeepMLP
from .mlp import MLP

Net = MLP | DeepMLP | ConvNet
_KINDS: dict[str, type] = {kind.__name__: kind for kind in (MLP, DeepMLP, ConvNet)}
_SHORTCUTS: dict[str | None, Shortcut] = {None: "projection", "_noshort": "none", "_option_a": "identity"}
NAMES = "resnet56, resnet56_noshort, resnet56_option_a, resmlp32, resmlp32_noshort (any depth), mlp-128-64"


def named(name: str, input_shape: tuple[int, ...], outputs: int, width: int | None = None) -> Net:
    """The net of this name, for examples of `input_shape`.

    `resnet56` and `resnet56_noshort` are Li et al.'s; `_option_a` has He et al.'s zero-padded shortcuts.
    `resmlp32` and `resmlp32_noshort` are DeepMLPs. `mlp-128-64` lists its hidden sizes.
    """
    if match := re.fullmatch(r"res(net|mlp)(\d+)(_noshort|_option_a)?", name):
        depth, block = int(match[2]), Block(shortcut=_SHORTCUTS[match[3]])
        if match[1] == "mlp":
            return DeepMLP(math.prod(input_shape), outputs, depth, 48 if width is None else width, block)
        if len(input_shape) != 3:
            raise LosslandError(f"{name} takes images; these examples have shape {input_shape}")
        return ConvNet(input_shape[-1], outputs, depth, 16 if width is None else width, block)
    if re.fullmatch(r"mlp(-\d+)*", name):
        return MLP((math.prod(input_shape), *map(int, name.split("-")[1:]), outputs))
    raise LosslandError(f"no model is called {name!r}; names look like {NAMES}")


def describe(net: Net) -> dict[str, Any]:
    return {"kind": type(net).__name__, **asdict(net)}


def from_description(description: dict[str, Any]) -> Net:
    fields = dict(description)
    if "block" in fields:
        fields["block"] = Block(**fields["block"])
    return _KINDS[fields.pop("kind")](**fields)
