"""`python -m benchmarks [NAME ...]`, on whichever device JAX finds. Run nothing else on the machine meanwhile."""

import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module

from lossland.cli.process import reuse_freed_memory
from lossland.errors import MissingData

# Each benchmark's module.
BENCHMARKS = {
    "resnet": "surfaces",
    "mlp": "surfaces",
    "figure1": "surfaces",
    "instruments": "instruments",
    "scaling": "scaling",
    "sampling": "scaling",
    "memory": "scaling",
    "conv_training": "training",
    "gradient_sweep": "training",
    "training_sweep": "training",
    "eigenvalues": "eigenvalues",
    "sharpness": "sharpness",
    "matching": "matching",
    "language_model": "language_model",
    "coverage": "coverage",
}
# On two cores these take most of an hour each, so they run only when they are named.
LONG = ("figure1", "coverage")
# What the name `gpu` stands for, the most telling first. Whatever has not ended by the limit is left out.
GPU_SET, GPU_SECONDS = ("resnet", "figure1", "eigenvalues", "conv_training", "mlp", "sampling"), 470


def run(name: str) -> None:
    # The commands that are timed, and PyTorch, need their share of a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if name == "conv_training":
        # As in `lossland train`. PyTorch runs under it too.
        reuse_freed_memory()
    import torch

    # Before any of PyTorch's threads start, so that they inherit it. Trained nets hold subnormal weights.
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as cache:
        # So that a first command finds no compiled program.
        os.environ["LOSSLAND_CACHE"] = cache
        try:
            getattr(import_module(f"benchmarks.{BENCHMARKS[name]}"), name)()
        except MissingData as lack:
            print(f"\nleft out {name}: {lack}")


def run_apart(names: tuple[str, ...], limit: float | None = None) -> int:
    """Each in a process of its own. Gives the worst exit status."""
    started, worst = time.monotonic(), 0
    for name in names:
        left = limit and max(limit - (time.monotonic() - started), 1e-3)
        try:
            worst = worst | subprocess.run([sys.executable, "-m", "benchmarks", name], timeout=left).returncode
        except subprocess.TimeoutExpired:
            print(f"\nleft out {name}: the {limit} seconds were over")
    return worst


def main(names: tuple[str, ...]) -> int | str:
    if names == ("gpu",):
        finds_gpu = [sys.executable, "-c", "import jax, sys; sys.exit(jax.default_backend() != 'gpu')"]
        return "JAX finds no GPU" if subprocess.run(finds_gpu).returncode else run_apart(GPU_SET, GPU_SECONDS)
    if not set(names) <= set(BENCHMARKS):
        return f"the benchmarks are {', '.join(BENCHMARKS)}; or give gpu alone"
    if len(names) != 1:
        return run_apart(names or tuple(name for name in BENCHMARKS if name not in LONG))
    run(names[0])
    return 0


if __name__ == "__main__":
    sys.exit(main(tuple(sys.argv[1:])))
