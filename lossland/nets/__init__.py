"""Networks as pure functions: `params, state = net.init(key)`, then `net.apply(params, x, state)`."""

from .activity import activity
from .block import PLACEMENTS, Block
from .branches import Branch, Gated
from .catalogue import named
from .deep import ConvNet, DeepMLP
from .flax_modules import NNX, Linen
from .layers import ACTIVATIONS, Conv, Dense, init_layer, init_norm, normalise
from .lesions import interchangeable, random_path, reordered, swapped_order
from .mlp import MLP
from .protocol import Net
from .scalar import ScalarNet
from .textbook import collapse, from_matrices, summary, to_matrices
from .transformer import Transformer

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "NNX",
    "PLACEMENTS",
    "Block",
    "Branch",
    "Conv",
    "ConvNet",
    "DeepMLP",
    "Dense",
    "Gated",
    "Linen",
    "Net",
    "ScalarNet",
    "Transformer",
    "activity",
    "collapse",
    "from_matrices",
    "init_layer",
    "init_norm",
    "interchangeable",
    "named",
    "normalise",
    "random_path",
    "reordered",
    "summary",
    "swapped_order",
    "to_matrices",
]
