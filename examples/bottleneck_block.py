"""He et al.'s bottleneck as a Flax module, for MLPs and conv nets: narrow, work, widen."""

from typing import Any

import flax.linen as nn


class Bottleneck(nn.Module):
    width: int

    @nn.compact
    def __call__(self, z: Any, train: bool, activate: Any) -> Any:
        narrow, pixel_axes = max(self.width // 4, 1), z.ndim - 2
        for index, (units, side) in enumerate([(narrow, 1), (narrow, 3), (self.width, 1)]):
            layer = nn.Conv(units, (side, side), use_bias=False) if pixel_axes else nn.Dense(units, use_bias=False)
            z = nn.BatchNorm(not train, momentum=0.9)(layer(activate(z) if index else z))
        return z
