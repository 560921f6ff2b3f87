"""Every instrument on a small and a large input: from Python twice, and from the command line twice."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import lossland as ll

from .common import command, seconds

KEY = jax.random.key(0)
# A model's name, its examples, and the side of its grids.
INPUTS = {"small": ("mlp-32", 1_000, 11), "large": ("mlp-512-512", 20_000, 11)}


def _from_python(net: ll.Checkpoint, other: ll.Checkpoint, data: Any, side: int) -> dict[str, Callable[[], object]]:
    model, axis = (net.loss, net.params, data), np.linspace(-1, 1, side)
    directions = ll.random_directions(KEY, net.params)
    square: dict[str, Any] = {"x": axis, "y": axis}
    path = [snapshot.params for snapshot in net.snapshots]
    ends = net.params, other.params, data
    few = net.loss, net.params, tuple(array[: len(array) // 10] for array in data)
    return {
        "train": lambda: ll.train(net.loss, data, ll.Recipe(steps=300), KEY).losses,
        "evaluate": lambda: ll.evaluate(*model),
        "exact surface": lambda: ll.surface(*model, directions, **square),
        "sampled surface": lambda: ll.surface(*model, directions, **square, rtol=0.01, atol=0.01, strata=data[1]),
        "PCA plane": lambda: ll.pca_plane(path).surface(net.loss, data, points=side),
        "spectrum, a tenth of the data": lambda: ll.spectrum(*few, key=KEY),
        "curvature map, the same": lambda: ll.curvature_map(*few, directions[:1], key=KEY, x=axis[::3], tol=1e-2),
        "layers, the same": lambda: ll.curvature_by_layer(*few, key=KEY),
        "top eigenpair, the same": lambda: ll.top_eigenpair(*few, KEY),
        "matched line": lambda: ll.match_weights(net.loss, *ends).surface(net.loss, data),
        "curve, 300 steps": lambda: ll.bezier_curve(net.loss, *ends, ll.Recipe(300), KEY).surface(
            net.loss, data, points=25
        ),
        "input gradients": lambda: ll.input_gradients(lambda x: net.net.apply(net.params, x)[0], data[0]),
    }


def _commands(model: str, size: int, side: int, folder: Path) -> dict[str, list[object]]:
    inputs = ["--checkpoint", folder / "net.safetensors", "--data", folder / "data.npz", "--out", folder / "out.nc"]
    surface = ["surface", *inputs, f"--x=-1:1:{side}", f"--y=-1:1:{side}"]
    train = ["train", "--model", model, "--steps", 300, "--data", folder / "data.npz"]
    line = ["line", folder / "net.safetensors", folder / "second.safetensors", *inputs[2:], "--x=0:1:25"]
    return {
        "train": [*train, "--out", folder / "other.safetensors"],
        "exact surface": surface,
        "sampled surface": [*surface, "--rtol", 0.01, "--atol", 0.01],
        "spectrum, a tenth of the data": ["spectrum", *inputs, "--examples", size // 10],
        "PCA plane": ["path", *inputs[1:], "--points", side],
        "curvature map, the same": [
            "map",
            *inputs,
            "--examples",
            size // 10,
            "--x=-1:0.8:4",
            "--tol",
            1e-2,
            "--select",
            "*",
        ],
        "layers, the same": ["layers", *inputs, "--examples", size // 10, "--select", "*"],
        "matched line": [*line, "--match"],
        "curve, 300 steps": [*line, "--bend", 300],
    }


def instruments() -> None:
    for label, (model, size, side) in INPUTS.items():
        x = np.random.default_rng(0).standard_normal((size, 64), np.float32)
        data, loss = (x, x[:, :10].argmax(1)), ll.Objective(ll.nets.named(model, (64,), 10))
        net, other = (ll.train(loss, data, ll.Recipe(steps=200), jax.random.key(seed), snapshots=5) for seed in (0, 1))
        print(f"\n{label}: {model}, {size:,} examples. Seconds of a first and a second call, then of two commands")
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            ll.save_checkpoint(net, folder / "net.safetensors")
            ll.save_checkpoint(other, folder / "second.safetensors")
            np.savez(folder / "data.npz", x_train=data[0], y_train=data[1])
            commands = _commands(model, size, side, folder)
            for instrument, call in _from_python(net, other, data, side).items():
                times = [seconds(call), seconds(call)]
                times += [command(*commands[instrument], "--overwrite") for _ in range(2) if instrument in commands]
                print(f"  {instrument:32}" + "".join(f"{taken:8.2f}" for taken in times), flush=True)
