"""Directions, planes, exact and sampled surfaces, and their measures."""

import lazy_loader

# So that `lossland.measures` finds it.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["measures"])
