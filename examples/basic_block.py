from typing import Any

from jax import Array, random

from lossland.nets import init_layer, init_norm, normalise


def init(key: Array, width: int, fan_in: int, window: int) -> Any:
    keys, (affine, statistics) = [random.fold_in(key, count) for count in (1, 2)], init_norm("batch", width)
    layers = [init_layer(keys[i], "he", n, width, window=window, bias=False) for i, n in enumerate([fan_in, width])]
    return {"layers": layers, "norms": [affine] * 2}, [statistics] * 2


def apply(params: Any, z: Array, state: Any, mode: Any, stride: int, activate: Any) -> Any:
    z, first = normalise("batch", params["norms"][0], state[0], params["layers"][0](z, stride), mode)
    z, second = normalise("batch", params["norms"][1], state[1], params["layers"][1](activate(z)), mode)
    return z, [first, second]


branch = init, apply  # The numbers are those of the built-in block, in MLPs and in conv nets.
