"""Networks as pure functions: `params, state = net.init(key)`, then `net.apply(params, x, state)`."""

from .activity import activity
from .block import PLACEMENTS, Block
from .catalogue import Net, named
from .deep import ConvNet, DeepMLP
from .layers import ACTIVATIONS, Conv, Dense
from .lesions import interchangeable, random_path, reordered, swapped_order
from .mlp import MLP
from .scalar import ScalarNet
from .textbook import collapse, from_matrices, summary, to_matrices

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
    "activity",
    "collapse",
    "from_matrices",
    "interchangeable",
    "named",
    "random_path",
    "reordered",
    "summary",
    "swapped_order",
    "to_matrices",
]
