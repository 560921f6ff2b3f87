"""A checkpoint holds no code. Its net's outputs on made-up inputs show whether the right code was passed again."""

from typing import Any

import jax
import numpy as np

from ..engine.compiling import Traced, compiled
from ..errors import LosslandError, first_line
from ..nets import ConvNet, DeepMLP, Linen, Net
from ..params.trees import PyTree

# An example's inputs are normal draws times the first number, plus the second. Some nets need large or positive ones.
_SCALINGS, _MOST_VALUES = np.array([(1, 0), (10, 0), (100, 0), (0.1, 1)], np.float32), 16
# Room for another device's rounding, which a deep net amplifies.
_TOLERANCE = 2e-3


def signature_of(net: Net, params: PyTree, state: PyTree, training: dict[str, Any]) -> list[list[float]] | None:
    """None if nothing says what the net's inputs look like."""
    if (example := _example(net, training)) is None:
        return None
    # RandomState's stream is frozen.
    rng, shape = np.random.RandomState(0), (len(_SCALINGS), *example.shape[1:])
    if np.issubdtype(example.dtype, np.integer):
        x = rng.randint(2, size=shape).astype(np.int32)
    else:
        x = (rng.normal(size=shape).T * _SCALINGS[:, 0] + _SCALINGS[:, 1]).T.astype(np.float32)
    with jax.default_matmul_precision("highest"):
        arguments = params, x, state
        outputs = np.asarray(compiled(Traced(net.apply, *arguments), arguments)(*arguments), float).reshape(len(x), -1)
    return outputs[:, :: -(-outputs.shape[1] // _MOST_VALUES)].tolist()


def _example(net: Net, training: dict[str, Any]) -> Any:
    if hasattr(type(net), "example") or isinstance(net, Linen):
        return net.example  # type: ignore[attr-defined]
    if "input_shape" in training:
        return np.zeros((1, *training["input_shape"]), training.get("input_type", "float32"))
    if isinstance(net, DeepMLP | ConvNet):
        return np.zeros((1, net.inputs) if isinstance(net, DeepMLP) else (1, 8, 8, net.channels))
    return None


def check_signature(
    stored: list[list[float]], net: Net, params: PyTree, state: PyTree, training: dict[str, Any]
) -> None:
    advice = "pass the net or the branch as it was when the file was saved"
    try:
        found = signature_of(net, params, state, training) or stored
    except Exception as error:
        raise LosslandError(f"this code fails on the stored weights ({first_line(error)}); {advice}") from error
    size = np.abs(np.nan_to_num(stored, posinf=0, neginf=0)).max(axis=1, keepdims=True)
    if np.shape(found) != np.shape(stored) or not np.allclose(found, stored, 0, _TOLERANCE * size, equal_nan=True):
        raise LosslandError(f"this code computes another function from the stored weights; {advice}")
