"""Tracking the top eigenvalue to 1% over a training run, beside calling PyHessian at the same steps.

Both take the net in evaluation mode, and each gets the loosest of its tolerances that is within 1% at every step.
lossland's time is what recording adds to the run. PyHessian's leaves out copying the weights.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from lossland.experiments.li_pair import LI_PREPROCESSING
from pyhessian import hessian

import lossland as ll

from .common import ON_GPU, as_torch, cifar, medians, mlp_twin, report, resnet_twin

TOLERANCES = tuple(step / 10**decade for decade in range(2, 6) for step in (10, 7, 5, 3, 2))
ERROR = 0.01


def _pyhessian(twins: Sequence[Any], batch: Any, truths: np.ndarray) -> tuple[float, float]:
    """The seconds, and the tolerance that it took."""
    for tolerance in TOLERANCES:
        total = 0.0
        for seed, (twin, truth) in enumerate(zip(twins, truths, strict=True)):
            torch.manual_seed(seed)
            started = time.perf_counter()
            value = hessian(twin, torch.nn.CrossEntropyLoss(), data=batch, cuda=ON_GPU).eigenvalues(200, tolerance)[0][
                0
            ]
            total += time.perf_counter() - started
            if abs(value / truth - 1) > ERROR:
                break
        else:
            return total, tolerance
    return np.inf, np.nan


def _compare(title: str, loss: Any, data: Any, recipe: ll.Recipe, every: int, batch: Any, twin: Callable) -> None:
    def timed(**options: Any) -> tuple[ll.Checkpoint, float]:
        started = time.perf_counter()
        return ll.train(loss, data, recipe, jax.random.key(0), progress=False, **options), time.perf_counter() - started

    def recording(tolerance: float) -> tuple[ll.Checkpoint, float]:
        return timed(record={"top": ll.Sharpness(loss, batch, in_training=False, tol=tolerance)}, every=every)

    def truth(snapshot: Any) -> float:
        options: Any = {"k": 1, "ends": "largest", "trace_probes": 0, "density_probes": 0, "progress": False}
        found = ll.spectrum(loss, snapshot.params, batch, key=jax.random.key(1), state=snapshot.state, **options)
        return found["largest"].item()

    run = timed(snapshots=recipe.steps // every + 1)[0]
    truths = np.array(list(map(truth, run.snapshots)))
    for tolerance in TOLERANCES:
        run_with_records, at_first = recording(tolerance)
        if (error := np.abs(run_with_records.records["top"] / truths - 1).max()) <= ERROR:
            break
    twins = [twin(loss.net, snapshot.params, snapshot.state) for snapshot in run.snapshots]
    times = medians({"with": lambda: recording(tolerance)[1], "without": lambda: timed()[1]})
    found = {
        f"ll.Sharpness, worst error {error:.2%}": (times["with"] - times["without"], tolerance),
        "its first run, which compiles": (at_first - times["without"], tolerance),
        "PyHessian": _pyhessian(twins, as_torch(loss, batch), truths),
    }
    rates = {f"{name} (tol {tol:g}, {taken:.1f} s)": len(truths) / taken for name, (taken, tol) in found.items()}
    report(f"Sharpness at {len(truths)} steps of {title}", "a second", rates)


def sharpness() -> None:
    digits = ll.load_data("digits").train
    loss = ll.Objective(ll.nets.named("resmlp56", (8, 8, 1), 10)).standardised(digits[0])
    _compare("the 56-layer MLP, 1,536 examples", loss, digits, ll.Recipe(steps=300), 5, digits, mlp_twin)
    loss = ll.Objective(ll.nets.named("resnet20", (32, 32, 3), 10), **LI_PREPROCESSING)
    recipe = ll.Recipe(steps=60, batch_size=32)
    _compare("ResNet-20, 128 images", loss, cifar(), recipe, 4, tuple(array[:128] for array in cifar()), resnet_twin)
