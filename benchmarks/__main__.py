"""`python -m benchmarks [NAME ...]`. Run nothing else on the machine meanwhile."""

import sys
from importlib import import_module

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


def main() -> None:
    import torch

    import lossland as ll

    # Before any of PyTorch's threads start, so that they inherit it. Trained nets hold subnormal weights.
    torch.set_flush_denormal(True)
    for name in sys.argv[1:] or [name for name in BENCHMARKS if name != "coverage"]:
        if name not in BENCHMARKS:
            sys.exit(f"the benchmarks are {', '.join(BENCHMARKS)}")
        try:
            getattr(import_module(f"benchmarks.{BENCHMARKS[name]}"), name)()
        except ll.MissingData as lack:
            print(f"\nleft out {name}: {lack}")


if __name__ == "__main__":
    main()
