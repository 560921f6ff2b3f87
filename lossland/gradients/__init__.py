"""Input gradients, norms by layer, gradients as signals, and their theory."""

import lazy_loader

# So that `lossland.theory` finds it.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["theory"])
