"""Networks as pure functions: `params, state = net.init(key)`, then `net.apply(params, x, state)`."""

from .block import PLACEMENTS, Block
from .catalogue import Net, named
from .deep import ConvNet, DeepMLP
from .layers import ACTIVATIONS, Conv, Dense
from .mlp import MLP
from .scalar import ScalarNet

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "PLACEMENTS",
    "Block",
    "Conv",
    "ConvNet",
    "DeepMLP",
    "Dense",
    "Net",
    "ScalarNet",
    "named",
]
