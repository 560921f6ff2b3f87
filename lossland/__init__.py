"""Loss landscapes, gradients and curvature of neural networks, in JAX."""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so `lossland --help` needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
