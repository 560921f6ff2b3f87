"""`python -m benchmarks [NAME ...]`. Run nothing else on the machine meanwhile."""

import subprocess
import sys
from importlib import import_module

from lossland.cli.process import reuse_freed_memory
from lossland.errors import MissingData

BENCHMARKS = {
    "resnet": "surfaces",
    "mlp": "surfaces",
    "scaling": "scaling",
    "conv_training": "training",
    "gradient_sweep": "training",
    "training_sweep": "training",
    "eigenvalues": "eigenvalues",
    "coverage": "coverage",
}


def run(name: str) -> None:
    if name == "conv_training":
        # As in `lossland train`. PyTorch runs under it too.
        reuse_freed_memory()
    import torch

    # Before any of PyTorch's threads start, so that they inherit it. Trained nets hold subnormal weights.
    torch.set_flush_denormal(True)
    try:
        getattr(import_module(f"benchmarks.{BENCHMARKS[name]}"), name)()
    except MissingData as lack:
        print(f"\nleft out {name}: {lack}")


if __name__ == "__main__":
    names = sys.argv[1:] or [name for name in BENCHMARKS if name != "coverage"]
    if not set(names) <= set(BENCHMARKS):
        sys.exit(f"the benchmarks are {', '.join(BENCHMARKS)}")
    if len(names) == 1:
        run(names[0])
    else:
        sys.exit(max(subprocess.run([sys.executable, "-m", "benchmarks", name]).returncode for name in names))
