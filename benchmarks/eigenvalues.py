"""Time to the top Hessian eigenvalue at a relative error of 1e-3, beside PyHessian and curvlinops.

Each tool gets the loosest of its tolerances that reaches that error from all three starting vectors.
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from curvlinops import HessianLinearOperator
from lossland.experiments.li_pair import LI_PREPROCESSING
from pyhessian import hessian
from scipy.sparse.linalg import eigsh

import lossland as ll

from .common import ON_GPU, REPEATS, as_torch, cifar, mlp_twins, report, resnet_twin, seconds

TOLERANCES = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5)
Solver = Callable[[float, int], float]


def _time_to(truth: float, solve: Solver) -> tuple[float, float]:
    """The median seconds, and the tolerance that it took."""
    for tolerance in TOLERANCES:
        times = []
        for seed in range(REPEATS):
            start, value = time.perf_counter(), solve(tolerance, seed)
            if abs(value / truth - 1) > 1e-3:
                break
            times.append(time.perf_counter() - start)
        else:
            return float(np.median(times)), tolerance
    return np.inf, np.nan


def _compare(title: str, net: ll.Checkpoint, twin: Any, data: Any) -> None:
    batch, criterion = as_torch(net.loss, data), torch.nn.CrossEntropyLoss()

    def power_iteration(tolerance: float, seed: int) -> float:
        torch.manual_seed(seed)
        return hessian(copy.deepcopy(twin), criterion, data=batch, cuda=ON_GPU).eigenvalues(200, tolerance)[0][0]

    def arpack(tolerance: float, seed: int) -> float:
        operator = HessianLinearOperator(twin, criterion, list(twin.parameters()), [batch], check_deterministic=False)
        start = np.random.default_rng(seed).normal(size=operator.shape[0])
        return eigsh(operator.to_scipy(), 1, which="LA", tol=tolerance, v0=start, ncv=8)[0][0]

    def whole_call(tolerance: float, seed: int) -> float:
        options: Any = {"k": 1, "ends": "largest", "trace_probes": 0, "density_probes": 0, "tol": tolerance}
        return ll.spectrum(net.loss, net.params, data, key=jax.random.key(seed), state=net.state, **options)[
            "largest"
        ].item()

    first = seconds(partial(whole_call, 1e-3, 99))
    truth = whole_call(1e-4, 99)
    ours, tolerance = _time_to(truth, whole_call)
    found = {
        "ll.spectrum, a whole second call": (ours, tolerance),
        "its first call, which compiles": (first, 1e-3),
        "PyHessian": _time_to(truth, power_iteration),
        "curvlinops with eigsh": _time_to(truth, arpack),
    }
    rates = {f"{name} (tol {tol:g}, {taken:.2f} s)": 1 / taken for name, (taken, tol) in found.items()}
    report(f"Top eigenvalue ({truth:.4g}) of {title}", "a second", rates)


def eigenvalues() -> None:
    _compare("the 56-layer MLP, 1,536 examples", *mlp_twins())
    loss = ll.Objective(ll.nets.named("resnet20", (32, 32, 3), 10), **LI_PREPROCESSING)
    net = ll.train(loss, cifar(), ll.Recipe(steps=60, batch_size=32), jax.random.key(0))
    twin = resnet_twin(net.net, net.params, net.state)
    _compare("ResNet-20, 128 images", net, twin, tuple(array[:128] for array in cifar()))
